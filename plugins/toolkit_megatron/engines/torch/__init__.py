"""Gemma2 on torch: a plain model, with parallelism applied from outside."""
