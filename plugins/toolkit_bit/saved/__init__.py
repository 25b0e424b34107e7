"""A saved model: its config, and what `toolkit eval` needs."""
