"""A chat model learns one routing task after another."""
