"""Sharing circuits between processes, through Redis."""

from tripwatch._extras import needs_extra
from tripwatch.fleet.quorum import Quorum

with needs_extra("redis"):
    from tripwatch.fleet.store import RedisStore

__all__ = ["Quorum", "RedisStore"]
