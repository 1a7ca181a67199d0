"""Repair of causal language models. It needs torch."""
