"""The breaker: the core behind a lock and a clock, and the plain ways of calling through it."""
