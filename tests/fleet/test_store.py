import asyncio
import gc
import logging
import subprocess
import sys
import traceback
import weakref

import pytest
import redis
import redis.asyncio

from tests.fleet.fixtures import all_become, states
from tests.redis_server import RedisServer
from tests.support import eventually, fail, free_port, run_python
from tripwatch import BreakerGroup, CircuitBreaker, CircuitOpenError
from tripwatch.fleet import RedisStore, thread


def store_logs(signals):
    return [log for log in signals.logs if log["event"] == "circuit_breaker.store"]


@pytest.fixture
def quick_beats(fleet, monkeypatch):
    monkeypatch.setattr(thread, "HEARTBEAT", 0.1)
    monkeypatch.setattr(thread, "VOTE_DELAY", 0.3)


@pytest.mark.parametrize(("mishap", "cure"), [("kill", "restart"), ("pause", "resume")])
def test_without_redis_a_circuit_trips_locally_says_so_once_and_rejoins(
    fleet, signals, quick_beats, monkeypatch, mishap, cure
):
    monkeypatch.setattr("tripwatch.fleet.client.TIMEOUT", 0.7)
    store = fleet.store()
    breaker, _ = fleet.join(store=store), fleet.join(store=store, name="another")
    getattr(fleet.redis, mishap)()
    assert breaker.call(int) == 0
    fail(breaker, 3)
    assert breaker.state == "open"
    eventually(lambda: not store.connected)
    for _ in range(2 if mishap == "kill" else 1):
        tried = store._thread._last_heartbeat
        eventually(lambda tried=tried: store._thread._last_heartbeat > tried)
    getattr(fleet.redis, cure)()
    eventually(lambda: len(store_logs(signals)) > 1)
    assert [
        (log["log_level"], log["circuit_breaker.store.connected"]) for log in store_logs(signals)
    ] == [("warning", False), ("info", True)]
    second, third = fleet.join_all("aa")
    fail(second, 3)
    all_become([third], "open")


def test_no_call_speaks_to_redis(fleet, monkeypatch):
    breaker, other = fleet.join_all("aa")
    speakers, send = set(), redis.Connection.send_packed_command

    def spy(*args, **kwargs):
        speakers.add(traceback.extract_stack()[0].filename)  # Where its thread began.
        return send(*args, **kwargs)

    monkeypatch.setattr(redis.Connection, "send_packed_command", spy)
    BreakerGroup("hosts", store=fleet.stores[breaker])["new"].call(int)
    fail(breaker, 3)
    fail(other, 3)
    fleet.advance(2000)
    breaker.call(int)
    fleet.settle()
    assert speakers == {thread.__file__}


def test_those_who_wait_their_turn_probe_by_themselves_once_redis_is_gone(fleet):
    breakers = fleet.join_all("aaa")
    fail(breakers[0], 3)
    fail(breakers[1], 3)
    all_become(breakers, "open")
    fleet.redis.kill()
    eventually(lambda: not any(each._engine.machine.phase.probe_delay for each in breakers))
    fleet.advance(1000)
    assert states(breakers) == ["half_open"] * 3


def test_a_sick_host_cannot_outvote_hosts_that_an_emptied_redis_has_not_met_again(fleet):
    *sick, healthy = fleet.join_all("aab")
    fleet.redis.empty()
    fail(sick[0], 3)
    fail(sick[1], 3)
    eventually(lambda: fleet.redis.client.zcard(f"{fleet.client.prefix}votes:api") == 2)
    fleet.settle()
    assert healthy.state == "closed"


@pytest.mark.parametrize("seed", range(4))
def test_garbage_opens_nothing_and_is_replaced(fleet, signals, quick_beats, seed):
    breakers = fleet.join_all("aaa")
    fleet.order("reset")
    fleet.settle()
    fleet.redis.fill_with_garbage(seed)
    assert fleet.circuit("nothing") is None
    fleet.settle()
    assert states(breakers) == ["closed"] * 3
    fail(breakers[0], 3)
    fail(breakers[1], 3)
    all_become(breakers, "open")
    assert not store_logs(signals)


def test_a_full_redis_breaks_no_call(fleet):
    (breaker,) = fleet.join_all("a")
    fleet.redis.client.config_set("maxmemory", 1)
    fail(breaker, 3)
    assert breaker.state == "open"
    fleet.redis.client.config_set("maxmemory", 0)
    eventually(lambda: fleet.circuit().processes == {"open": 1})


def test_a_missed_message_is_made_up_for(fleet):
    (breaker,) = fleet.join_all("a")
    fleet.redis.client.client_kill_filter(_type="pubsub")
    fleet.order("open")
    all_become([breaker], "open")
    eventually(fleet.redis.client.pubsub_channels)


def test_a_store_that_starts_without_redis_joins_later(fleet, caplog, quick_beats):
    fleet.redis.kill()
    breaker = fleet.join(telemetry=None)
    eventually(lambda: "circuits are local" in caplog.text)
    assert breaker.call(int) == 0
    fleet.redis.restart()
    eventually(fleet.circuit)


def test_a_wrong_password_reaches_no_signal(signals, caplog):
    caplog.set_level(logging.DEBUG)
    with RedisServer(password="right") as server:
        url = server.url.replace(":right@", "someone:hunter2@")
        with RedisStore(url, "shop") as store:
            breaker = CircuitBreaker("api", store=store)
            breaker.call(int)
            (log,) = eventually(lambda: store_logs(signals))
    assert log["error.type"] == "redis.exceptions.AuthenticationError"
    assert f"127.0.0.1:{server.port}" in log["circuit_breaker.reason"]
    everything = (
        f"{signals.logs} {[span.to_json() for span in signals.spans]} {caplog.text} {store}"
    )
    assert "hunter2" not in everything
    assert "someone" not in everything


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2/x@127.0.0.1:{port}",
        "redis://:hunter2#@127.0.0.1:{port}",
        "redis://127.0.0.1:{port}/hunter2@127.0.0.1",
        "http://:hunter2@127.0.0.1:{port}",
        "redis://:hunter2@127.0.0.1:{port}x",
        "redis://127.0.0.1:{port}?pasword=hunter2",
        "redis://:hunter2@127.0.0.1:{port}/db1",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(redis_server, url):
    with pytest.raises(ValueError, match="give redis://") as caught:
        RedisStore(url.format(port=redis_server.port), "shop")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    "bad",
    [{"namespace": "a}b"}, {"namespace": ""}, {"host": ""}, {"quorum": 2}, {"join_timeout": -1}],
)
def test_a_bad_option_is_named(redis_server, bad):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(bad))}=.*give"):
        RedisStore(redis_server.url, **{"namespace": "shop", **bad})


@pytest.mark.parametrize("options", [{"decode_responses": True, "protocol": 2}, {"protocol": 3}])
def test_a_client_can_be_given_and_is_left_open(fleet, options):
    with redis.Redis("127.0.0.1", fleet.redis.port, **options) as client:
        breaker = fleet.join(store=fleet.store(url=client))
        fleet.settle()
        fleet.order("open")
        all_become([breaker], "open")
        assert fleet.join(store=fleet.store(url=client)).state == "open"
        fleet.stores[breaker].close()
        assert client.ping()


def test_a_hang_is_noticed_through_a_client_that_has_no_timeout(fleet, monkeypatch):
    monkeypatch.setattr("tripwatch.fleet.client.TIMEOUT", 0.3)
    with redis.Redis("127.0.0.1", fleet.redis.port, socket_timeout=None) as client:
        store = fleet.store(url=client)
        eventually(lambda: store.connected)
        fleet.redis.pause()
        eventually(lambda: not store.connected)
        fleet.redis.resume()
        eventually(lambda: store.connected)
        assert client.connection_pool.connection_kwargs["socket_timeout"] is None


def test_a_sentinels_client_can_be_given(fleet, tmp_path):
    port, settings = free_port(), tmp_path / "sentinel.conf"
    settings.write_text(
        f"bind 127.0.0.1\nport {port}\ndir {tmp_path}\n"
        f"sentinel monitor main 127.0.0.1 {fleet.redis.port} 1\n"
    )
    command = ["redis-server", settings, "--sentinel"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sentinel:
        try:
            assert any("+monitor" in line for line in sentinel.stdout)
            store = fleet.store(url=redis.Sentinel([("127.0.0.1", port)]).master_for("main"))
            breaker = fleet.join(store=store)
            fleet.settle()
            fleet.order("open")
            all_become([breaker], "open")
            assert repr(store).endswith(" at main>")
        finally:
            sentinel.kill()


def test_a_namespace_is_required_and_the_error_names_the_old_one(redis_server):
    with pytest.raises(TypeError, match='namespace="default" finds what was stored'):
        RedisStore(redis_server.url)


def test_an_async_client_is_refused_with_the_fix(redis_server):
    with pytest.raises(TypeError, match=r"give a URL or a redis\.Redis, in async programs too"):
        RedisStore(redis.asyncio.Redis.from_url(redis_server.url), "shop")


async def test_async_calls_follow_the_fleet(fleet):
    (breaker,) = fleet.join_all("a")
    await breaker.acall(asyncio.sleep, 0)
    fleet.order("open")
    all_become([breaker], "open")
    with pytest.raises(CircuitOpenError):
        await breaker.acall(asyncio.sleep, 0)


def test_the_documented_acl_is_enough(fleet):
    rule = (
        "on >secret ~tripwatch:* &tripwatch:* +@connection +@scripting +@pubsub +@hash "
        "+@sortedset +time +del +exists +pexpire +pttl"
    )
    fleet.redis.client.execute_command("ACL", "SETUSER", "fleet", *rule.split())
    url = fleet.redis.url.replace("//", "//fleet:secret@")
    breakers = [fleet.join(store=fleet.store(url=url)) for _ in range(3)]
    fail(breakers[0], 3)
    fail(breakers[1], 3)
    all_become(breakers, "open")


def test_members_of_a_group_come_and_go(fleet):
    group = BreakerGroup("hosts", max_size=2, store=fleet.store())
    group["first"].call(int)
    eventually(lambda: fleet.circuit("hosts/first"))
    first = weakref.ref(group["first"]._engine)
    for key in range(500):
        group[key].call(int)
    gc.collect()
    assert first() is None
    eventually(lambda: fleet.circuit("hosts/499") and not fleet.circuit("hosts/first"))
    fleet.order("open", name="hosts/499")
    all_become([group[499]], "open")


def test_a_store_lives_as_long_as_its_breakers_and_then_leaves(fleet):
    before = set(sys._current_frames())
    breaker = CircuitBreaker("api", store=RedisStore(fleet.redis.url, fleet.namespace))
    gc.collect()
    eventually(fleet.circuit)
    del breaker
    eventually(lambda: gc.collect() >= 0 and set(sys._current_frames()) <= before)
    assert fleet.circuit() is None
    eventually(lambda: not fleet.redis.client.pubsub_channels())


def test_a_listener_that_exits_does_not_end_the_sharing(fleet):
    def leave(change):
        raise SystemExit

    (breaker,) = fleet.join_all("a", on_state_change=leave)
    for action in ("open", "close"):
        fleet.order(action)
        fleet.settle()
    assert breaker.state == "closed"
    assert breaker.snapshot().mode == "forced"


def test_the_process_ends_although_a_stopped_thread_holds_the_connection_pool(fleet):
    done = run_python(
        """
        import sys, threading
        from tripwatch.fleet import RedisStore

        with RedisStore(*sys.argv[1:], join_timeout=20) as store:
            print(store.connected)
        store._thread.has_ended.wait()
        # The interpreter can stop the subscriber's thread at this point, as it exits.
        threading.Thread(target=store._client.redis.connection_pool._lock.acquire).start()
        """,
        fleet.redis.url,
        fleet.namespace,
    )
    assert done.stdout == "True\n"


def test_forked_children_are_members_of_their_own(fleet):
    run_python(
        """
        import os, sys
        from tests.support import eventually, fail
        from tripwatch import CircuitBreaker, ConsecutiveFailures
        from tripwatch.fleet import RedisStore

        store = RedisStore(*sys.argv[1:], join_timeout=20)
        breaker = CircuitBreaker("api", trip=ConsecutiveFailures(3), open_for=1000, store=store)
        stay, go = os.pipe()
        children = []
        for failures in (0, 3, 3):
            if (child := os.fork()) == 0:
                os.close(go)
                fail(breaker, failures)
                eventually(lambda: breaker.state == "open")
                os.read(stay, 1)
                sys.exit()
            children.append(child)
        eventually(lambda: breaker.state == "open")
        os.close(go)
        assert [os.waitpid(child, 0)[1] for child in children] == [0, 0, 0]
        assert store.connected
        """,
        fleet.redis.url,
        fleet.namespace,
    )
    assert fleet.circuit().state == "open"


def test_traffic_does_not_grow_with_the_calls(fleet, monkeypatch):
    monkeypatch.setattr(thread, "HEARTBEAT", 1000)
    (breaker,) = fleet.join_all("a", telemetry=None)

    def commands():
        return fleet.redis.client.info("commandstats")["cmdstat_evalsha"]["calls"]

    before = commands()
    for _ in range(5000):
        breaker.call(int)
        fail(breaker)
    assert commands() == before


def test_news_of_one_circuit_does_not_fetch_the_records_of_all(fleet, monkeypatch):
    monkeypatch.setattr(thread, "CATCH_UP", 20)
    breakers = fleet.join_all("aaa")
    fleet.redis.client.config_resetstat()
    fail(breakers[0], 3)
    fail(breakers[1], 3)
    all_become(breakers, "open")
    fleet.settle()
    assert "cmdstat_hgetall" not in fleet.redis.client.info("commandstats")


def test_a_record_that_has_expired_is_cleared_out(fleet):
    store = fleet.store()
    _held = fleet.join(store=store), fleet.join(store=store, name="brief")
    fleet.settle()
    fleet.order("open")
    fleet.order("open", name="brief", duration=0.5)
    eventually(lambda: not fleet.record("brief"))
    assert fleet.record()


def test_a_url_given_as_the_namespace_is_not_quoted(redis_server):
    with pytest.raises(ValueError, match="namespace=") as caught:
        RedisStore("checkout", redis_server.url.replace("//", "//:hunter2@"))
    assert "hunter2" not in str(caught.value)
