"""What every kind that predicts one distribution an anchor shares, on NumPy alone."""
