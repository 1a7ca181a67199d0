"""Readers of result files, and the pairing of their items."""
