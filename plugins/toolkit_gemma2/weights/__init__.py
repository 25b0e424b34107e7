"""Weights between Hugging Face, our checkpoints and MindSpeed: a tensor at a time, bit for bit."""
