"""The log record that says that Redis is lost, or that it is back."""

import logging

from tripwatch.breaker.sharing import SharedCircuit
from tripwatch.telemetry import names
from tripwatch.telemetry.config import Fields, Telemetry
from tripwatch.telemetry.emitter import Emitter


def log_connection(circuits: list[SharedCircuit], address: str, error_type: str | None) -> None:
    """It uses a breaker's logger. An error's message is left out, as it can quote a password."""
    level, reason = logging.INFO, f"Redis at {address} is back; circuits are shared again"
    fields: Fields = {names.STORE_CONNECTED: error_type is None}
    if error_type is not None:
        level = logging.WARNING
        reason = f"Redis at {address} cannot be used; circuits are local until it can"
        fields = {**fields, names.ERROR_TYPE: error_type}
    emitter = next((each.emitter for each in circuits if each.emitter.config), None)
    emitter = emitter or Emitter(Telemetry(logger=logging.getLogger(names.SCOPE)), {})
    emitter.log(level, names.STORE_EVENT, {**fields, names.REASON: reason})
