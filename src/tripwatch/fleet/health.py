"""Logging once that Redis is lost, and once that it is back."""

import logging

from tripwatch.breaker.sharing import SharedCircuit
from tripwatch.telemetry import names
from tripwatch.telemetry.config import Fields, Telemetry
from tripwatch.telemetry.emitter import Emitter
from tripwatch.telemetry.fields import error_type_of


class Health:
    def __init__(self, address: str) -> None:
        self.is_connected = False
        self._address = address
        self._error_type: str | None = None
        self._has_logged_loss = False

    def succeeded(self) -> None:
        self.is_connected, self._error_type = True, None

    def failed(self, error: Exception) -> None:
        # Only the type is kept: a message can quote a command, and AUTH is one.
        self.is_connected, self._error_type = False, error_type_of(error)

    def log_change(self, circuits: list[SharedCircuit]) -> None:
        """It uses a breaker's logger, so it logs nothing until there is a breaker."""
        if not circuits or self._has_logged_loss == (self._error_type is not None):
            return
        self._has_logged_loss = not self._has_logged_loss
        level, reason = logging.INFO, f"Redis at {self._address} is back; circuits are shared again"
        fields: Fields = {names.STORE_CONNECTED: self.is_connected}
        if self._error_type is not None:
            level = logging.WARNING
            reason = f"Redis at {self._address} cannot be used; circuits are local until it can"
            fields = {**fields, names.ERROR_TYPE: self._error_type}
        emitter = next((each.emitter for each in circuits if each.emitter.config), None)
        emitter = emitter or Emitter(Telemetry(logger=logging.getLogger(names.SCOPE)), {})
        emitter.log(level, names.STORE_EVENT, {**fields, names.REASON: reason})
