"""What the nodes work with: the settings, the caller, and the live parts of one task."""
