"""The recipe demo, for training-toolkit."""
