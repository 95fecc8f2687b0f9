"""The supervisor starts the actors and owns what must outlive them. It touches no request."""
