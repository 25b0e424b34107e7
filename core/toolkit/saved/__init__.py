"""A saved model after training: opening, evaluating and exporting it."""
