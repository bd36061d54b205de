import gc

import pytest

from tests.support import fail
from tripwatch import CircuitBreaker, ConsecutiveFailures
from tripwatch.testing import FakeClock, capture_telemetry


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker runs a whole file, and all the tests of one RabbitMQ, which starts slowly."""
    for item in items:
        kind = getattr(item, "callspec", None) and item.callspec.params.get("kind")
        on_broker = kind in ("rabbitmq3", "rabbitmq4")
        item.add_marker(pytest.mark.xdist_group(kind if on_broker else item.location[0]))


def pytest_collection_finish():
    """Keeps the collector away from all that is imported, which makes each `gc.collect` quick."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_run_folder(tmp_path_factory):
    """Keeps the programs that tests start away from the user's real services."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIPWATCH_RUN_DIR", str(tmp_path_factory.mktemp("run")))
        yield


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def signals():
    with capture_telemetry() as captured:
        yield captured


@pytest.fixture
def make_breaker(clock):
    """Opens at 3 failures in a row, for 10 s of the fake clock, and closes after 1 probe."""

    def make(name="test", **options):
        usual = {"trip": ConsecutiveFailures(3), "open_for": 10, "probes": 1, "clock": clock}
        return CircuitBreaker(name, **(usual | options))

    return make


@pytest.fixture
def make_ready(make_breaker, clock):
    """A breaker that has tripped, and whose wait has passed."""

    def make(**options):
        breaker = make_breaker(**options)
        while breaker.state == "closed":
            fail(breaker)
        clock.advance(10)
        return breaker

    return make
