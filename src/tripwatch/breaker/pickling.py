"""Pickling and copying breakers and groups, which stand for one circuit wherever they go.

Each gets a token when it is made. Unpickling gives the object that has that token in this process,
and makes one only if there is none. So all the tasks that are sent to one worker share a circuit.
"""

import os
import pickle
import weakref
from collections import OrderedDict
from dataclasses import replace
from typing import Any, Self

from tripwatch._fork import ForkSafeLock

MAX_COPIES = 1024

live: weakref.WeakValueDictionary[bytes, "Picklable"] = weakref.WeakValueDictionary()
_copies: OrderedDict[bytes, "Picklable"] = OrderedDict()
"""Keeps the copies that were used last alive between tasks."""
_restoring = ForkSafeLock()


class Picklable:
    _token: bytes
    _is_copy = False
    _revision = 0
    """How often it was reconfigured, so that an old pickle cannot undo a newer one's settings."""

    def _register(self, token: bytes | None = None) -> None:
        self._token = token or os.urandom(16)
        live[self._token] = self

    def _pickle_state(self) -> tuple[type["Picklable"], dict[str, Any], Any]:
        """Its class, its fixed arguments, and what `_apply_settings` takes."""
        raise NotImplementedError

    def _apply_settings(self, settings: Any) -> None:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        kind, fixed, settings = self._pickle_state()
        telemetry, store = fixed.pop("telemetry"), fixed.pop("store")
        # Providers and loggers belong to one process, so a copy reports to the global ones.
        fixed["telemetry"] = telemetry and replace(
            telemetry, tracer_provider=None, meter_provider=None, logger=None
        )
        # The store stays as bytes, so that it connects only if a copy has to be made. The settings
        # come after the object, since a listener may refer to its own breaker.
        return _restore, (kind, self._token, fixed, pickle.dumps(store)), (self._revision, settings)

    def __setstate__(self, state: tuple[int, Any]) -> None:
        revision, settings = state
        with _restoring.value:
            if self._is_copy and revision > self._revision:
                self._apply_settings(settings)
                self._revision = revision

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _restore(kind: Any, token: bytes, fixed: dict[str, Any], store: bytes) -> Picklable:
    with _restoring.value:
        if (found := live.get(token)) is None:
            found = kind(**fixed, store=pickle.loads(store))
            live.pop(found._token)
            found._register(token)
            found._is_copy, found._revision = True, -1
        if found._is_copy:
            _copies[token] = found
            _copies.move_to_end(token)
            if len(_copies) > MAX_COPIES:
                _copies.popitem(last=False)
        return found
