"""The verbs, which join files and models to the numeric core."""
