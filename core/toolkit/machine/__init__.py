"""The machine's devices and memory: this one's, or those that `--hardware` names."""
