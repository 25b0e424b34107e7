"""Converts weights among Hugging Face, our checkpoints and MindSpeed, tensor by tensor, exactly."""
