"""Eight real processes under load, with real clocks and default settings."""

import time

import pytest

from tests.fleet.member import Member, members
from tests.redis_server import RedisServer
from tests.support import eventually
from tripwatch.control.overrides import Override
from tripwatch.fleet.service import FleetService


def become(group, state):
    eventually(lambda: all(member.ask("state") == state for member in group), within=40)


def changes(member, since):
    return [change for at, _, *change in member.ask("read", "log") if at > since]


def test_a_fleet_through_sick_hosts_an_outage_overrides_and_the_loss_of_redis():
    with RedisServer() as redis, members(redis.url, "aabbccdd") as everyone:
        service = FleetService(redis.url, "default")
        eventually(lambda: [each.processes for each in service.circuits()] == [{"closed": 8}])

        for sick in (everyone[:1], everyone[:2]):
            for member in sick:
                member.ask("break_down")
            eventually(lambda sick=sick: all(len(changes(each, 0)) >= 7 for each in sick))
            assert not any(changes(member, 0) for member in everyone[len(sick) :])

        # A second host makes a quorum. Then the healthy take their turns, and close it.
        everyone[2].ask("break_down")
        for member in everyone[3:]:
            eventually(lambda member=member: "closed" in [new for new, *_ in changes(member, 0)])
            assert changes(member, 0)[0][:2] == ["open", "fleet"]

        for member in everyone:
            member.ask("break_down")
        eventually(lambda: service.circuits()[0].processes == {"open": 8})
        # Only one process is left that is healthy, and one that might have the turn dies.
        everyone.pop().kill()
        since = time.monotonic()
        everyone[0].ask("recover")
        # Those that are slow to hear of it may be held by the next outage, before they close.
        eventually(
            lambda: any(c[:2] == ["closed", "fleet"] for m in everyone for c in changes(m, since)),
            60,
        )
        for member in everyone:
            member.ask("recover")
        become(everyone, "closed")

        service.override("api", Override.new("open", 600, "", "ops"))
        become(everyone, "open")
        service.override("api", Override.new("reset", None, "", "ops"))
        become(everyone, "closed")

        since = time.monotonic()
        for mishap in (redis.fill_with_garbage, redis.empty, redis.pause, redis.kill):
            mishap()
            for member in everyone:
                made = member.ask("calls")
                eventually(lambda member=member, made=made: member.ask("calls") > made + 3)
        redis.restart()
        eventually(lambda: [each.processes for each in service.circuits()] == [{"closed": 7}])
        assert [changes(each, since) + each.ask("read", "surprises") for each in everyone] == [
            []
        ] * 7


@pytest.mark.parametrize("skew", [3600, -3600])
def test_a_host_whose_wall_clock_is_an_hour_out_shares_as_well(redis_server, skew):
    with members(redis_server.url, "a", open_for=600) as (punctual,):
        skewed = Member(redis_server.url, "b", open_for=600, skew=skew)
        try:
            skewed.ask("break_down")
            punctual.ask("break_down")
            service = FleetService(redis_server.url, "default")
            eventually(lambda: [each.state for each in service.circuits()] == ["open"])
            assert 540 < service.circuits()[0].next_probe_in <= 600
            service.override("api", Override.new("close", 600, "", "ops"))
            become([skewed, punctual], "closed")
        finally:
            skewed.kill()
