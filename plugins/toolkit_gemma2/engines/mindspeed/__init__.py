"""The user's own MindSpeed-LLM checkout, started as its launcher starts it, and watched."""
