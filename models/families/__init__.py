"""One file for each model family. The registry finds every `Family` that they hold."""
