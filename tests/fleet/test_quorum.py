from unittest.mock import Mock

import pytest

from tests.fleet.fixtures import all_become, states
from tests.support import eventually, fail
from tripwatch import CircuitOpenError
from tripwatch.fleet import Quorum, hosts, link


def trip(*breakers):
    for breaker in breakers:
        fail(breaker, 3)


def test_two_processes_spread_a_trip_on_the_only_host(fleet):
    first, second, third = fleet.join_all("aaa")
    trip(first)
    fleet.settle()
    assert states([second, third]) == ["closed", "closed"]
    trip(second)
    all_become([third], "open")
    with pytest.raises(CircuitOpenError, match="the fleet saw 3 consecutive failures, last: Conn"):
        third.call(int)


def test_one_host_is_no_quorum_even_if_the_other_is_idle(fleet):
    *sick, second_host, bystander = fleet.join_all("aaabb")
    trip(*sick)
    fleet.settle()
    assert states([second_host, bystander]) == ["closed", "closed"]
    trip(second_host)
    all_become([bystander], "open")


@pytest.mark.parametrize(("with_calls", "needed"), [(9, 3), (8, 2)])
def test_a_quarter_of_the_hosts_with_recent_calls_is_needed(fleet, with_calls, needed):
    breakers = fleet.join_all("abcdefghijklm")
    for breaker in breakers[:with_calls]:
        breaker.call(int)
    fleet.settle()
    trip(*breakers[: needed - 1])
    fleet.settle()
    assert states(breakers).count("open") == needed - 1
    trip(breakers[needed - 1])
    all_become(breakers, "open")


@pytest.mark.parametrize("is_repeat", [True, False])
def test_a_process_whose_calls_work_does_not_follow_a_repeated_outage(
    fleet, monkeypatch, is_repeat
):
    monkeypatch.setattr(link, "REPEAT_WITHIN", 600 * is_repeat)
    *sick, healthy, idle = everyone = fleet.join_all("abcd")
    trip(*sick)
    all_become(everyone, "open")
    fleet.settle()
    fleet.advance(2000)
    healthy.call(int)
    all_become(everyone, "closed")
    fleet.settle()
    trip(*sick)
    all_become([*sick, idle], "open")
    fleet.settle()
    assert healthy.state == ("closed" if is_repeat else "open")
    if is_repeat:
        assert healthy not in fleet.line()
        trip(healthy)
        fleet.settle()
        healthy._engine.clock.advance(1000)
        assert healthy.call(int) == 0  # It does not wait for a turn behind the others.
        trip(healthy)
        healthy._engine.clock.advance(1000)
        fail(healthy)
        eventually(lambda: healthy in fleet.line())


def test_the_quorum_can_be_set(fleet):
    alone = fleet.join(store=fleet.store("a", quorum=Quorum(processes=1, hosts=1)))
    (other,) = fleet.join_all("b")
    trip(alone)
    all_become([other], "open")


@pytest.mark.parametrize("how", ["recovers", "is reset", "leaves", "is forced"])
def test_a_vote_ends_when_its_process(fleet, how):
    first, second, third = fleet.join_all("aaa")
    trip(first)
    fleet.settle()
    fleet.advance(1000)
    {
        "recovers": lambda: first.call(int),
        "is reset": first.reset,
        "leaves": fleet.stores[first].close,
        "is forced": first.force_open,
    }[how]()
    fleet.settle()
    trip(second)
    fleet.settle()
    assert third.state == "closed"


def test_forcing_a_circuit_in_code_is_no_vote_and_stands_against_the_fleet(fleet):
    first, second, pinned, *others = fleet.join_all("aaaaa")
    first.force_open()
    second.force_open()
    pinned.force_closed()
    fleet.settle()
    assert states(others) == ["closed", "closed"]
    trip(*others)
    fleet.settle()
    assert (fleet.circuit().state, pinned.state) == ("open", "closed")


def test_shadows_follow_the_fleet_but_have_no_vote(fleet):
    *shadows, quiet_shadow = fleet.join_all("aaa", shadow=True)
    real = fleet.join_all("aa")
    trip(*shadows)
    fleet.settle()
    assert states(real) == ["closed", "closed"]
    trip(*real)
    all_become([quiet_shadow], "open")
    assert quiet_shadow.call(int) == 0


def test_two_breakers_of_one_name_in_one_process_have_one_vote(fleet):
    store = fleet.store()
    twins = [fleet.join(store=store), fleet.join(store=store)]
    (other,) = fleet.join_all("a")
    trip(*twins)
    fleet.settle()
    assert other.state == "closed"


def test_names_namespaces_and_databases_are_independent(fleet):
    apart = [
        fleet.join(name="api2"),
        fleet.join(store=fleet.store(namespace="other")),
        fleet.join(store=fleet.store(url=f"{fleet.redis.url}/1")),
    ]
    *voters, bystander = fleet.join_all("aaa")
    trip(*voters)
    all_become([bystander], "open")
    fleet.settle()
    assert states(apart) == ["closed"] * 3


def test_news_says_so_and_links_to_the_trip(fleet, signals):
    *voters, bystander = fleet.join_all("aaa")
    trip(*voters)
    all_become([bystander], "open")
    fleet.settle()
    changes = [span for span in signals.spans if span.name == "circuit_breaker.state_change api"]
    *trips, news = changes
    assert [span.attributes["circuit_breaker.source"] for span in changes] == [
        "local",
        "local",
        "fleet",
    ]
    (link,) = news.links
    ids = [(each.context.trace_id, each.context.span_id) for each in (link, *trips)]
    assert ids[0] in ids[1:]
    assert fleet.circuit().trace_id == f"{link.context.trace_id:032x}"
    assert [log["circuit_breaker.source"] for log in signals.logs if log["log_level"] == "warning"][
        -1
    ] == "fleet"


@pytest.mark.parametrize("bad", [{"processes": 0}, {"hosts": 1.5}, {"share": 25}])
def test_a_bad_quorum_names_the_option(bad):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(bad))}=.*give"):
        Quorum(**bad)


def test_an_outage_on_the_only_host_binds_no_newcomer_until_it_trips_too(fleet):
    *sick, neighbour = fleet.join_all("aaa")
    trip(*sick)
    all_become([neighbour], "open")
    newcomer, bystander = fleet.join_all("bc")
    assert states([newcomer, bystander, fleet.join("a")]) == ["closed", "closed", "open"]
    trip(newcomer)
    all_become([bystander], "open")


def test_the_pods_of_one_node_count_as_one_host(fleet, monkeypatch):
    def pod(name, boot_id):
        with monkeypatch.context() as patch:
            patch.setattr(hosts, "socket", Mock(gethostname=lambda: name))
            patch.setattr(hosts, "_MACHINES_OWN_NAME", "another namespace")
            patch.setattr(hosts, "Path", lambda path: Mock(read_text=lambda: boot_id))
            return fleet.join(None)

    *sick, second, bystander = (pod(f"pod-{n}", node * 36) for n, node in enumerate("aabb"))
    fleet.settle()
    trip(*sick)
    fleet.settle()
    assert states([second, bystander]) == ["closed", "closed"]
    assert (fleet.circuit().hosts, fleet.circuit().hosts_not_closed) == (2, ["pod-0", "pod-1"])
    trip(second)
    all_become([bystander], "open")
