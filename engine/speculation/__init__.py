"""Where draft tokens come from. `engine/core/speculator.py` decides when they are asked for, and verifies them."""
