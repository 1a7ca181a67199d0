"""Receipts: their format, signatures and verification."""
