"""The commands, and the local supervisor."""
