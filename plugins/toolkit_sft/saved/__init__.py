"""A saved fine-tune: evaluating it, generating from it, and merging its adapter."""
