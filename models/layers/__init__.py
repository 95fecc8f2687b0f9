"""The layers that families share. Building one declares its weights, and calling it issues its operations."""
