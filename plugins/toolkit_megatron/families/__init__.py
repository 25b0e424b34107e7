"""What model to build: the families, a model's settings, and its `config.json`."""
