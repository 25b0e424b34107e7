"""Pretraining of a reversible transformer on bits."""
