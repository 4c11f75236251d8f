"""Changes of the model while it serves: weights, adapters, pauses and memory."""
