"""Runs the user's MindSpeed-LLM checkout as its Gemma2 launch script would, and monitors it."""
