"""From `--data-path` to samples of tokens. It imports no framework."""
