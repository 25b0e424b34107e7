"""Conversions of a Hugging Face folder. They need torch, so the driver runs them as probes."""
