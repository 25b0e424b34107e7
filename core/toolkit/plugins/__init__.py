"""Finding plugins and their recipes, and calling their hooks."""
