"""What holds beyond the anchors."""
