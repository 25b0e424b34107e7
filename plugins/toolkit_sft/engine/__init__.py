"""The model and the task, which run in the workers and in the planning subprocess (`probe`)."""
