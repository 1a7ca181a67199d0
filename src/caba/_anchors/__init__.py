"""Anchors: reading them, naming them and hashing them."""
