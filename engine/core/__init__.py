"""Scheduling decisions in plain Python: no torch, no I/O, and time is passed in."""
