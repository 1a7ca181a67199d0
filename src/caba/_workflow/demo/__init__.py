"""A month in the life of a digit reader, with and without the gate.

`digits.npz` holds the 1,797 test images of "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak (1998), from the UCI Machine Learning Repository, under CC BY 4.0.
"""
