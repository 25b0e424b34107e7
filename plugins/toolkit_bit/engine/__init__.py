"""The workers' side, and the only part of the plugin that imports torch."""
