import json
import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fleet.fixtures import all_become
from tests.support import eventually, fail
from tripwatch.fleet.records import ClockOffset, read_record, read_update
from tripwatch.fleet.service import FleetService

TEXT = Path(__file__).with_name("format-1.json").read_text()
SAMPLE = json.loads(TEXT)
CIRCUITS = SAMPLE["hashes"]["tripwatch:1:{shop}:circuits"]


def test_format_1_is_still_read(fleet):
    client = fleet.redis.client
    shift = client.time()[0] * 1000 - SAMPLE["now"]
    sample = json.loads(re.sub(r"\b17988\d{8}\b", lambda time: str(int(time[0]) + shift), TEXT))
    for key, fields in sample["hashes"].items():
        for field, value in fields.items():
            client.hset(key, field, value if isinstance(value, str) else json.dumps(value))
    for key, members in sample["sorted sets"].items():
        client.zadd(key, members)

    service = FleetService(fleet.redis.url, "shop")
    assert [each.processes for each in service.circuits()] == [
        {"half_open": 1},
        {"forced_open": 1},
    ]
    store = fleet.store("web-3", namespace="shop")
    payments, search, mail = (
        fleet.join(name=name, store=store) for name in ("payments", "search", "mail")
    )
    assert (
        payments.snapshot().reason == "the fleet saw 8 net failures, last: ConnectionRefusedError"
    )
    assert 540 < payments.snapshot().retry_after <= 600
    assert search.snapshot().reason == "forced open: reindexing (by ops@desk)"
    fail(mail, 3)
    eventually(
        lambda: service.circuits()[0].name == "mail" and service.circuits()[0].state == "open"
    )
    update = read_update(json.dumps(SAMPLE["message"]), now=0)
    assert (update.name, update.record.override.action, update.record.override.expires) == (
        "search",
        "reset",
        540,
    )


def test_what_is_written_is_format_1_and_every_key_expires(fleet):
    breakers = fleet.join_all("aaa")
    fail(breakers[0], 3)
    fleet.settle()
    client = fleet.redis.client
    lives = {key: client.pttl(key) for key in client.scan_iter()}
    fleet.order("reset")
    fleet.settle()  # Or a member that hears it late would close again after its next trip.
    all_become(breakers, "closed")
    fail(breakers[0], 3)
    fail(breakers[1], 3)
    all_become(breakers, "open")
    lives |= {key: client.pttl(key) for key in client.scan_iter()}
    assert {key.decode().removeprefix(fleet.client.prefix).split(":")[0] for key in lives} == {
        "circuits",
        "processes",
        "process",
        "hosts",
        "callers",
        "votes",
    }
    assert -1 not in lives.values()
    for part, expected in (CIRCUITS["payments"] | CIRCUITS["search"]).items():
        written = fleet.record()[part]
        assert {key: type(each) for key, each in written.items()} == {
            key: type(each) for key, each in expected.items()
        }


def test_a_wait_does_not_grow_when_rediss_clock_is_set_back():
    moment = ClockOffset(SAMPLE["now"] - 3_600_000, monotonic=0)
    assert read_record(json.dumps(CIRCUITS["payments"]), moment).outage.probe_at == pytest.approx(
        601
    )


@given(
    st.sampled_from(sorted(CIRCUITS["payments"]["outage"])),
    st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists),
)
def test_a_spoiled_field_is_refused_or_harmless(field, value):
    text = json.dumps({"outage": CIRCUITS["payments"]["outage"] | {field: value}})
    with suppress(ValueError):
        outage = read_record(text, ClockOffset(SAMPLE["now"], 0)).outage
        assert outage.reason.isprintable()
        assert outage.probe_at < 1e9
        assert type(outage.rounds) is int
        assert outage.rounds >= 0
