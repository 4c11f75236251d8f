"""The typed gRPC client, which resumes a request on another router."""
