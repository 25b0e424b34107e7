"""One subpackage for each framework that can train the model."""
