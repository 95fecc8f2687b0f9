"""Models that give one vector for a prompt: embedders and classifiers."""
