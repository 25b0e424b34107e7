"""What comes after training: opening a run's model, to evaluate it, sample from it or export it."""
