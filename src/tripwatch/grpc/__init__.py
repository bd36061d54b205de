"""Guarding gRPC clients. `tripwatch.grpc.aio` is the same for asyncio."""

from tripwatch.grpc import aio
from tripwatch.grpc.router import DEFAULT_BYPASS, Rules
from tripwatch.grpc.sync import insecure_channel, interceptors, secure_channel

__all__ = ["DEFAULT_BYPASS", "Rules", "aio", "insecure_channel", "interceptors", "secure_channel"]
