"""Baton: an LLM serving cluster that hands prompts from prefill nodes to decode nodes."""

__version__ = "0.1.0"
