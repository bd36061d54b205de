"""What a caller gives or gets reaches no span, metric or log record."""

from contextlib import suppress

import httpx
import pytest

from tests.http.conftest import server as server
from tests.support import eventually
from tripwatch import ConsecutiveFailures, fallback
from tripwatch.fallbacks import Default, Defer, LastGood, Replayed, SQLiteQueue, names
from tripwatch.fallbacks.queues.sqlite import SQLiteCursor
from tripwatch.http.httpx import guard_client

MARKER = "hush-hush"


def everything(signals):
    spans = [span.to_json() for span in signals.spans]
    return str([spans, signals.logs, [each.to_json() for each in signals.metrics.values()]])


def test_fallbacks_deferrals_and_replays_show_no_data(server, make_breaker, signals, tmp_path):
    def broken(error, *args, **kwargs):
        raise KeyError(MARKER)

    def get(text, **more):
        url = server.url.replace("//", f"//me:{MARKER}@") + f"{text}?q={text}"
        return client.get(url, headers={"Cookie": text}).raise_for_status().text

    breaker = make_breaker(trip=ConsecutiveFailures(99))
    with (
        SQLiteQueue(tmp_path / "calls.db", max_failures=1) as queue,
        guard_client(
            httpx.Client(trust_env=False), make_breaker("host", trip=ConsecutiveFailures(99))
        ) as client,
    ):
        chains = [LastGood(shared=True)], [Default(MARKER)], [broken], [Defer(queue)]
        functions = [fallback(*chain, on=Exception)(breaker(get)) for chain in chains]
        for status, change in ((200, int), (503, int), (503, breaker.force_open)):
            server.replies(status, MARKER.encode(), {"Set-Cookie": MARKER})
            breaker.reset(), change()
            for function in functions:
                for more in ({}, {MARKER: bytearray(MARKER.encode())}):
                    with suppress(Exception):
                        function(MARKER, **more)
        breaker.reset()
        assert queue.replay() == Replayed(failed=1)
        breaker.call(int)
        assert queue.replay() == Replayed(set_aside=1)
        shown = everything(signals)
    for sign in (names.UNCACHED_EVENT, names.REPLAY_EVENT, names.ANSWER_AGE, names.QUEUE_DEPTH):
        assert sign in shown
    assert MARKER not in shown


@pytest.mark.parametrize("kind", [OSError, TypeError])
def test_a_worker_in_trouble_shows_no_message(signals, tmp_path, monkeypatch, kind):
    def fail(*args, **kwargs):
        raise kind(MARKER)

    monkeypatch.setattr(SQLiteCursor, "next_due", fail)
    with SQLiteQueue(tmp_path / "calls.db") as queue, queue.worker():
        (record,) = eventually(lambda: signals.logs)
    assert MARKER not in str(record)
    assert record["error.type"] == kind.__name__
