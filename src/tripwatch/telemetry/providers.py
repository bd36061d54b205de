"""Finding the tracer, meter and logger that a `Telemetry` means at this moment."""

import logging
from collections.abc import Mapping
from typing import Any, ClassVar
from weakref import WeakSet

import structlog
from opentelemetry import trace
from opentelemetry.trace import NoOpTracer, ProxyTracer, ProxyTracerProvider, Tracer

from tripwatch.telemetry import names
from tripwatch.telemetry.config import Telemetry
from tripwatch.telemetry.metrics import Meters, meters_for

stdlib_logger = logging.getLogger(names.SCOPE)
_STANDARD = (logging.Logger, logging.LoggerAdapter)

# Gives a real tracer once the application has set one, for a third of what asking for the
# global provider costs.
_get_global_tracer = ProxyTracerProvider().get_tracer


class Providers:
    """Settled once where it can be, so that a signal which is off costs next to nothing."""

    __slots__ = (
        "__weakref__",
        "awaits_tracer",
        "config",
        "logger",
        "meters",
        "own_logger",
        "tracer",
    )

    stand_ins: ClassVar[Telemetry] = Telemetry()
    """What tests put in place of the global providers."""
    _all: ClassVar["WeakSet[Providers]"] = WeakSet()

    tracer: Tracer | None
    awaits_tracer: bool
    meters: Meters

    def __init__(self, config: Telemetry) -> None:
        self.config = config
        self.connect()
        self._all.add(self)

    @classmethod
    def redirect(cls, stand_ins: Telemetry) -> None:
        cls.stand_ins = stand_ins
        for providers in list(cls._all):
            providers.connect()

    def connect(self) -> None:
        config, stand_ins = self.config, self.stand_ins
        provider = (
            config.tracer_provider or stand_ins.tracer_provider or trace.get_tracer_provider()
        )
        self._adopt(provider.get_tracer(names.SCOPE) if config.spans else NoOpTracer())
        self.meters = meters_for(config.meter_provider or stand_ins.meter_provider)
        self.own_logger = stand_ins.logger if config.logger is None else config.logger
        self.logger: Any = None

    def _adopt(self, tracer: Tracer) -> None:
        awaits = isinstance(tracer, ProxyTracer)
        self.tracer = None if awaits or isinstance(tracer, NoOpTracer) else tracer
        self.awaits_tracer = awaits

    def find_tracer(self) -> Tracer | None:
        if (
            self.awaits_tracer
            and type(tracer := _get_global_tracer(names.SCOPE)) is not ProxyTracer
        ):
            self._adopt(tracer)
        return self.tracer

    def logger_for(self, level: int) -> Any:
        """The logger to write to, or None if it would drop a record of this level."""
        logger = self.own_logger
        if logger is None:
            # Until it is configured, structlog prints everything to stdout.
            if not structlog.is_configured():
                return stdlib_logger if stdlib_logger.isEnabledFor(level) else None
            if self.logger is None:
                self.logger = structlog.get_logger(names.SCOPE)
            logger = self.logger
        if isinstance(logger, _STANDARD):
            return logger if logger.isEnabledFor(level) else None
        logger = logger.bind()
        try:
            # Asked of the class, since a generic bound logger answers to any name by logging.
            return logger if type(logger).is_enabled_for(logger, level) else None
        except AttributeError:  # It has no levels.
            return logger


def write(logger: Any, level: int, event: str, fields: Mapping[str, object]) -> None:
    if isinstance(logger, _STANDARD):
        line = " ".join(f"{key}={value!r}" for key, value in fields.items())
        # Other keys could collide with a record's own.
        extra = {key: value for key, value in fields.items() if "." in key}
        logger.log(level, "%s %s", event, line, extra=extra)
    else:
        getattr(logger, logging.getLevelName(level).lower())(event, **fields)
