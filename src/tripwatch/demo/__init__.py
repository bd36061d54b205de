"""`tripwatch demo`: a real gRPC service goes wrong, and three circuits respond."""
