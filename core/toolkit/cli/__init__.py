"""The `toolkit` command and all that it prints."""
