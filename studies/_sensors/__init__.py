"""The UCI-HAR stream of linear heads, which the har, gates and anchors studies share."""
