"""The fast path: a cheaper forward and backward over transformers' weights and peft's adapter.

Shapes: T tokens of all the examples, end to end; H hidden; B, S a batch and its length; N heads of
size D.
"""
