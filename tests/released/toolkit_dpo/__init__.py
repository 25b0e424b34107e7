"""Direct preference optimization, as a plugin that extends qwen-lora-sft."""
