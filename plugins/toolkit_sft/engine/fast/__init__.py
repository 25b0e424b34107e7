"""The fast path: transformers' own weights and peft's own adapter, run with less work.

Shapes: T tokens of all the examples, end to end; H hidden; B, S a batch and its length; N heads of
size D.
"""
