"""What faces the user: the gateway actor, its protocols, and the command line."""
