"""Images and audio: from a caller's files to what the nodes encode, and their places in the prompt."""
