"""Ma and Wu's admission diagnostic: which valid updates does each rule let through, at what cost?"""
