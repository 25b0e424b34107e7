"""The GPU path with no GPU: a pretend device, and Inductor lowering for a made-up card."""
