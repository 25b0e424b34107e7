"""Starting a run's processes and following them to the end."""
