"""Saying once that Redis is lost, and once that it is back."""

import logging
from contextlib import suppress

from tripwatch.breaker.sharing import SharedCircuit
from tripwatch.telemetry import names
from tripwatch.telemetry.config import Fields
from tripwatch.telemetry.fields import error_type_of
from tripwatch.telemetry.providers import stdlib_logger, write


class Health:
    def __init__(self, address: str) -> None:
        self.is_connected = False
        self._address = address
        self._error_type: str | None = None
        self._told_of_loss = False

    def found(self) -> None:
        self.is_connected, self._error_type = True, None

    def lost(self, error: Exception) -> None:
        # Only the type is kept: a message can quote a command, and AUTH is one.
        self.is_connected, self._error_type = False, error_type_of(error)

    def tell(self, circuits: list[SharedCircuit]) -> None:
        """Through a breaker's logger, so it waits until there is a breaker."""
        if not circuits or self._told_of_loss == (self._error_type is not None):
            return
        self._told_of_loss = not self._told_of_loss
        level, reason = logging.INFO, f"Redis at {self._address} is back; circuits are shared again"
        fields: Fields = {names.STORE_CONNECTED: self.is_connected}
        if self._error_type is not None:
            level = logging.WARNING
            reason = f"Redis at {self._address} cannot be used; circuits are local until it can"
            fields = {**fields, names.ERROR_TYPE: self._error_type}
        fields = {**fields, names.REASON: reason}
        if emitter := next((each.emitter for each in circuits if each.emitter.config), None):
            emitter.log(level, names.STORE_EVENT, fields)
        else:
            with suppress(Exception):
                write(stdlib_logger, level, names.STORE_EVENT, fields)
