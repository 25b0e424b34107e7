"""Typed settings: the common ones, and how layers of values resolve into them."""
