"""Finds where a bad step came from, by replaying it. The patch works without this folder."""
