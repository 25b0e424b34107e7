"""Gemma2 pretraining. Only `engines` imports a framework."""
