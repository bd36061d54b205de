"""Logging faults in listeners, classifiers, exporters and log processors, at a bounded rate."""

import logging
import time
import traceback
from contextlib import suppress

from tripwatch.core import checks
from tripwatch.telemetry import names
from tripwatch.telemetry.fields import error_type_of
from tripwatch.telemetry.providers import Providers, stdlib_logger, write

QUIET_SECONDS = 60.0


class FaultLog:
    """Writes one record a minute for each culprit, and never raises."""

    __slots__ = ("_name", "_providers", "_quiet_until")

    def __init__(self, name: str, providers: Providers | None) -> None:
        self._name, self._providers = name, providers
        self._quiet_until: dict[str, float] = {}

    def __call__(self, culprit: str, fault: BaseException) -> None:
        now = time.monotonic()
        if now < self._quiet_until.get(culprit, now):
            return
        self._quiet_until[culprit] = now + QUIET_SECONDS
        fields: dict[str, object] = {
            names.NAME: self._name,
            names.REASON: f"{culprit} raised",
            names.ERROR_TYPE: error_type_of(fault),
        }
        # Where it was raised, in place of a message that could hold the caller's data.
        for frame, line in traceback.walk_tb(fault.__traceback__):
            fields |= {"code.file.path": frame.f_code.co_filename, "code.line.number": line}
        with suppress(Exception):
            if self._providers is not None:
                fields.update(self._providers.config.attributes or {})
                if self._providers.config.error_messages:
                    fields[names.ERROR_MESSAGE] = checks.printable(str(fault))
                if (logger := self._providers.logger_for(logging.ERROR)) is not None:
                    write(logger, logging.ERROR, names.FAULT_EVENT, fields)
                return
        # Telemetry is off, or the application's logging is itself at fault.
        with suppress(Exception):
            write(stdlib_logger, logging.ERROR, names.FAULT_EVENT, fields)
