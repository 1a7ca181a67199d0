"""The retention key's arithmetic: arrays in, values out."""
