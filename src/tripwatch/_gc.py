"""Whether this code was started by the garbage collector, finalising an abandoned call.

If so, it may have interrupted anything: the SDK or a logger while it holds a lock, or
`ContextVar.set`, which on Python 3.11 crashes the interpreter if its context changes meanwhile.
"""

import gc
from collections.abc import Callable
from threading import get_ident

collecting: list[int] = []
"""The collector's thread, while it runs. Test this first where speed matters."""


def is_finalising() -> bool:
    return get_ident() in collecting


# What it needs is bound early, since it is still called while the interpreter exits.
def _track(
    phase: str, info: object, threads: list[int] = collecting, me: Callable[[], int] = get_ident
) -> None:
    threads[:] = [me()] if phase == "start" else ()


gc.callbacks.append(_track)
