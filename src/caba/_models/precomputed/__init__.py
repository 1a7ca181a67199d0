"""Outputs that another system computed."""
