"""Gemma2 on MindSpore. The driver imports `launch` alone; a worker's way begins at `entry`."""
