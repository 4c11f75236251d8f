"""A node of several ranks."""
