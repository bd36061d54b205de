"""Answers for when a call is rejected: a default, the last good answer, or a queue."""

from tripwatch.fallbacks.decorator import fallback
from tripwatch.fallbacks.default import Default
from tripwatch.fallbacks.last_good import LastGood

__all__ = ["Default", "LastGood", "fallback"]
