"""Paired tests, the error account, planning and the audit: arrays in, values out."""
