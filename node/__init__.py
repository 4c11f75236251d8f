"""A node's two processes: the gRPC server and the engine."""
