"""`baton plan`: the real scheduler, worker and dispatcher on a virtual clock."""
