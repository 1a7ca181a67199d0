"""Causal language models, through transformers and PEFT."""
