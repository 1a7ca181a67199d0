"""Any `torch.nn.Module`, and what every kind built on torch shares."""
