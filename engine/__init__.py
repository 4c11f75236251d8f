"""The step loop, the runner and the sampler."""
