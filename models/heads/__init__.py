"""Small layers that guess further tokens from a model's hidden states."""
