import copy
import pickle

import cloudpickle
import pytest

from tests.support import counts, run_python
from tripwatch import Backoff, BreakerGroup, CircuitBreaker, ConsecutiveFailures, Telemetry
from tripwatch.breaker import pickling


def in_another_process(code, **pickles):
    """Runs `code` where `load(name)` unpickles the object of that name."""
    data = {
        name: each if isinstance(each, bytes) else cloudpickle.dumps(each)
        for name, each in pickles.items()
    }
    start = f"import gc, pickle, tripwatch\nload = lambda name: pickle.loads({data!r}[name])\n"
    run_python(start + "if True:" + code)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)
def test_its_own_process_gets_the_original_back(clone):
    group = BreakerGroup("hosts", ignore=KeyError)
    for original in (CircuitBreaker("a", failure_on=(OSError,)), group, group["host"]):
        assert clone(original) is original


def test_a_copied_client_shares_its_circuit_whatever_its_options():
    client = {"breaker": CircuitBreaker("a", failure_if=lambda result: result is None), "tags": []}
    twin = copy.deepcopy(client)
    assert twin["breaker"] is client["breaker"] and twin["tags"] is not client["tags"]


def test_an_old_pickle_changes_nothing_of_the_original():
    data = pickle.dumps(breaker := CircuitBreaker("a", shadow=True))
    breaker.reconfigure(shadow=False)
    assert pickle.loads(data).snapshot().mode == "normal"


def test_decorated_functions_of_every_kind_keep_their_breaker():
    breaker = CircuitBreaker("a")

    async def coroutine(): ...

    async def stream():
        yield 1

    for function in (coroutine, stream):
        assert cloudpickle.loads(cloudpickle.dumps(breaker(function))).circuit_breaker is breaker
    assert cloudpickle.loads(cloudpickle.dumps(breaker(lambda: 1)))() == 1
    assert list(cloudpickle.loads(cloudpickle.dumps(breaker(lambda: (yield 1))))()) == [1]
    assert counts(breaker) == {"success": 2}


def test_tasks_sent_to_one_worker_share_a_circuit_with_its_settings(signals):
    telemetry = Telemetry(
        signals.tracer_provider, logger=signals.telemetry.logger, attributes={"team": "a"}
    )
    breaker = CircuitBreaker(
        "a", trip=ConsecutiveFailures(3), open_for=Backoff(60, jitter=0), telemetry=telemetry
    )
    breaker.reconfigure(on_state_change=lambda change: setattr(breaker, "heard", change.new))
    in_another_process(
        """
        from tripwatch.testing import capture_telemetry
        with capture_telemetry() as signals:
            for _ in range(3):
                try:
                    load("task")()
                except ZeroDivisionError:
                    gc.collect()
        assert (load("breaker").state, load("breaker").heard) == ("open", "open")
        assert 50 < load("breaker").snapshot().retry_after <= 60
        assert load("namesake").state == "closed"
        assert signals.value("calls", name="a", team="a") == 3
        """,
        task=breaker(lambda: 1 / 0),
        breaker=breaker,
        namesake=CircuitBreaker("a"),
    )


def test_a_worker_follows_newer_settings_and_members_resolve_through_their_group():
    group = BreakerGroup("hosts", max_size=7, shadow=True)
    old = pickle.dumps(group["a"])
    group.reconfigure(shadow=False)
    in_another_process(
        """
        assert load("old").snapshot().mode == "shadow"
        assert load("group")["a"] is load("old")
        assert (load("old").snapshot().mode, load("group").max_size) == ("normal", 7)
        assert [each.name for each in tripwatch.breakers()] == ["hosts/a"]
        """,
        old=old,
        group=group,
    )


def test_only_so_many_copies_are_kept(monkeypatch):
    monkeypatch.setattr(pickling, "MAX_COPIES", 3)
    monkeypatch.setattr(pickling, "_copies", type(pickling._copies)())
    pickles = [pickle.dumps(CircuitBreaker(f"gone-{number}")) for number in range(10)]
    for data in pickles:
        pickle.loads(pickles[0]).call(int)
        pickle.loads(data)
    assert [each.name for each in pickling._copies.values()] == ["gone-8", "gone-0", "gone-9"]
    assert counts(pickle.loads(pickles[0])) == {"success": 10}
