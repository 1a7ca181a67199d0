"""Stable-Baselines3 models, with their observation normalisers."""
