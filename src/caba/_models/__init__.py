"""Kinds of model, and the path between two of them."""
