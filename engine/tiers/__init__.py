"""The prefix cache's tiers below the device: host memory, and a store."""
