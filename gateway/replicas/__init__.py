"""Several casts of one model: which one gets a request, and where it goes on if that one fails."""
