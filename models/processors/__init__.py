"""From a client's files to the arrays that a tower takes, and to their place in a prompt. None of it needs torch."""
