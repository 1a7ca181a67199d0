"""The verbs of a store, one deployed model's history."""
