"""Load generation, reports and micro-benchmarks."""
