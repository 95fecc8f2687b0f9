"""What every actor runs in: the shell, the supervisor, the arena and the journal."""
