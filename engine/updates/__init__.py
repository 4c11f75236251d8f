"""Replacing the weights of a model that is serving: staged and checked first, then copied into place."""
