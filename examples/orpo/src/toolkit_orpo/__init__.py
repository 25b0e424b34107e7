"""ORPO for training-toolkit."""
