"""The entry point that `opentelemetry-instrument` loads."""

import logging
from collections.abc import Collection
from typing import Any

from tripwatch._extras import needs_extra
from tripwatch.auto import state
from tripwatch.auto.setup import instrument, start_control_and_metrics, uninstrument, variable
from tripwatch.auto.wrappers import FaultBarrier

with needs_extra("auto"):
    from opentelemetry.instrumentation.instrumentor import BaseInstrumentor

MODE = "TRIPWATCH_AUTO"


class TripwatchInstrumentor(BaseInstrumentor):
    """Calls `tripwatch.instrument` if `TRIPWATCH_AUTO` is `shadow` or `enforce`."""

    def instrumentation_dependencies(self) -> Collection[str]:
        """None, since each client is optional."""
        return ()

    def _instrument(self, **kwargs: Any) -> None:
        mode = variable(MODE).lower()
        if mode in ("shadow", "enforce"):
            with FaultBarrier():  # An error would keep every later instrumentor from loading.
                instrument(shadow=mode == "shadow")
                start_control_and_metrics()
                state.log(f"clients are guarded in {mode} mode", logging.INFO)
        elif mode:
            state.log(f"nothing is guarded: {MODE}={mode!r:.50} is neither shadow nor enforce")

    def _uninstrument(self, **kwargs: Any) -> None:
        uninstrument()
