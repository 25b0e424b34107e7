"""Gemma2 on MindSpore. The driver imports only `launch`; workers start in `entry`."""
