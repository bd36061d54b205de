"""Waiting for a breaker's lock without starting a convoy.

A thread that blocks on a lock is handed it before it has the GIL, so the next thread finds it
taken too, and from then on every call costs a thread switch. Callers acquire inside their `try`,
as Ctrl-C could otherwise land between the two and leave the lock held.
"""

from threading import RLock
from time import sleep


def wait_for(lock: RLock) -> None:
    """Holds the lock afterwards even if it raises, since the caller's `finally` releases it."""
    try:
        for _ in range(20):
            sleep(0)  # Lets the holder, who was only switched out, finish.
            if lock.acquire(False):
                return
        lock.acquire()
    except BaseException:
        lock.acquire()
        raise
