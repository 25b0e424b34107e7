"""Pretraining with Megatron's flags and layouts. Only `engines` imports a framework."""
