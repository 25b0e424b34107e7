"""The torch engine: a plain model, with parallelism applied from outside."""
