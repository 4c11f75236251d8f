"""The sending half of the hand-off."""
