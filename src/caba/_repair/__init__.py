"""Training a candidate that keeps its new skill and drifts less. Nothing here sees an anchor."""
