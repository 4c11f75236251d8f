"""Sends the requests of dumps again, and compares the answers."""
