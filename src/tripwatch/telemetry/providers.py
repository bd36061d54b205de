"""Finding the tracer and the logger, which an application may set up at any time."""

import logging
from collections.abc import Mapping
from typing import Any

import structlog
from opentelemetry import trace
from opentelemetry.trace import NoOpTracer, ProxyTracer, ProxyTracerProvider, Tracer, TracerProvider
from structlog import get_config, is_configured

from tripwatch.telemetry.names import SCOPE

stdlib_logger = logging.getLogger(SCOPE)
_STANDARD = (logging.Logger, logging.LoggerAdapter)
_DROP_DEBUG = {structlog.make_filtering_bound_logger(level) for level in range(20, 60, 10)}

# This gives a real tracer once the application has set a provider, for a third of what asking
# for the global provider costs.
get_global_tracer = ProxyTracerProvider().get_tracer


class Traces:
    """Where spans go: to a provider, or to the global one once that is set."""

    def __init__(self, provider: TracerProvider | None = None) -> None:
        self.tracer: Tracer | None = None
        self.is_unknown = True
        """True until the application has set a provider."""
        if provider is not None:
            self._use(provider.get_tracer(SCOPE))

    def _use(self, tracer: Tracer) -> None:
        if not isinstance(tracer, ProxyTracer):
            self.tracer = None if isinstance(tracer, NoOpTracer) else tracer
            self.is_unknown = False

    def find(self) -> Tracer | None:
        """The tracer, or None while spans go nowhere."""
        if self.is_unknown and type(found := get_global_tracer(SCOPE)) is not ProxyTracer:
            self._use(found)
        return self.tracer


class Logs:
    """Where records go: to a logger, or to structlog once that is configured."""

    def __init__(self, logger: Any = None) -> None:
        self.logger = logger
        self._global_logger = structlog.get_logger(SCOPE)
        self.drops_debug_under: object = False
        """structlog's wrapper class when the logger was last bound, if it then dropped DEBUG."""

    def logger_for(self, level: int) -> Any:
        """The logger to write to, or None if it would drop a record of this level."""
        # Most records are dropped, and this finds out for much less than binding costs.
        if level == logging.DEBUG and self.drops_debug_under is get_config()["wrapper_class"]:
            return None
        given = self.logger
        # Until it is configured, structlog prints everything to stdout.
        if given is None and not is_configured():
            return stdlib_logger if stdlib_logger.isEnabledFor(level) else None
        if isinstance(given, _STANDARD):
            return given if given.isEnabledFor(level) else None
        wrapper = get_config()["wrapper_class"]
        logger = (self._global_logger if given is None else given).bind()
        self.drops_debug_under = type(logger) in _DROP_DEBUG and wrapper
        try:
            # The class is asked, since a generic bound logger answers to any name by logging.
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


GLOBAL_TRACES, GLOBAL_LOGS = Traces(), Logs()
NO_TRACES = Traces(trace.NoOpTracerProvider())
