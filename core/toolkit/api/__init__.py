"""Planning, starting and resuming runs: what the CLI and Python programs both call."""
