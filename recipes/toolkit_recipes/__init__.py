"""The built-in recipes: one YAML file each, with values and profiles only."""
