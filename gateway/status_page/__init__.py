"""The page at the gateway's root."""
