"""Submitting a run to Slurm. A run folder's own job is in `runs/slurm_job.py`."""
