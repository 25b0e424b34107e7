"""Settings and checks become a plan: capacity, `--fit` and `--rehearse`."""
