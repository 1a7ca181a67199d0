"""A language model with a system prompt and a list of tools."""
