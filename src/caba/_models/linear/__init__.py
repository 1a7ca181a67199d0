"""Linear softmax heads, on NumPy alone."""
