"""Threads, tasks, gRPC streams and forks, while the dependency, the collector and Redis fail."""
