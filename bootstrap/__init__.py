"""Rooms, fingerprints and the transports that carry KV pages between nodes."""
