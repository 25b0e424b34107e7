"""A saved model: what `toolkit eval` and `toolkit export` need."""
