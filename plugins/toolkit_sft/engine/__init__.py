"""All that imports a framework: it runs in the workers and in the probe."""
