"""The receiving half of the hand-off."""
