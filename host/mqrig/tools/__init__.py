"""The outside programs that the rig runs."""
