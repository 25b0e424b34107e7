"""An add-on with `toolkit import`, which turns a launcher or a config into a recipe file."""
