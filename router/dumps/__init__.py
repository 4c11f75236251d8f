"""Dumps of requests. A router tells its keeper, a process of its own, of each request, and the keeper writes."""
