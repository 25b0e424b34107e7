"""The run folder and what is stored in it. The driver and the workers both use this."""
