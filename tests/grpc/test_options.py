"""Keys, classification, bypass, pushback and bad input."""

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tripwatch.grpc
from tests.contract import MARKER, call_spans
from tests.grpc.forms import UNARY, forms, reported, resolved
from tests.support import counts, fail
from tripwatch import BreakerGroup, CircuitBreaker, CircuitOpenError, ConsecutiveFailures
from tripwatch.breaker.grpc_statuses import PUSHBACK, STATUS, grpc_retry_after
from tripwatch.grpc.channels import channel_options, server_fields

unary = forms(among=UNARY)


@unary
async def test_each_status_has_its_outcome(form, open_channel, make_breaker, signals):
    breaker = make_breaker()
    breaker.force_closed()
    channel = open_channel(breaker)
    errors = [code.name for code in StatusCode if code is not StatusCode.OK]
    for name in errors:
        await form.attempt(channel, name)
    await reported(signals, len(errors))
    failures = ["UNAVAILABLE", "RESOURCE_EXHAUSTED", "INTERNAL", "UNKNOWN", "DATA_LOSS"]
    assert {
        span.attributes["rpc.status_code"]: span.attributes["circuit_breaker.outcome"]
        for span in call_spans(signals)
    } == dict.fromkeys(errors, "success") | dict.fromkeys(failures, "failure") | {
        "DEADLINE_EXCEEDED": "timeout"
    }


def is_not_found(error):
    return error.code() is StatusCode.NOT_FOUND


@unary
@pytest.mark.parametrize(
    ("options", "rules", "behaviour", "outcome"),
    [
        ({}, {"failure_codes": {StatusCode.NOT_FOUND}}, "decline", "failure"),
        ({}, {"failure_codes": {StatusCode.NOT_FOUND}}, "fail", "success"),
        ({"failure_on": is_not_found}, {}, "decline", "failure"),
        ({"ignore": is_not_found}, {"failure_codes": [StatusCode.NOT_FOUND]}, "decline", "ignored"),
        ({"ignore": grpc.RpcError}, {}, "fail", "ignored"),
        ({"failure_if": lambda response: response.endswith(b"last")}, {}, "succeed", "failure"),
        ({"failure_if": lambda response: not response}, {}, "succeed", "success"),
        ({"failure_on": lambda error: 1 / 0}, {}, "fail", "ignored"),
        ({"ignore": lambda error: 1 / 0}, {}, "fail", "ignored"),
        ({"failure_if": lambda response: 1 / 0}, {}, "succeed", "ignored"),
    ],
)
async def test_users_change_what_counts_but_never_what_the_caller_gets(
    form, open_channel, make_breaker, options, rules, behaviour, outcome
):
    breaker = make_breaker(**options)
    seen = await form.attempt(open_channel(breaker, **rules), behaviour)
    assert seen is await form.attempt(open_channel(), behaviour)
    assert counts(breaker) == {outcome: 1}


@unary
@pytest.mark.parametrize(
    ("rules", "key"),
    [
        ({}, "test.Shop"),
        ({"key": "method"}, "test.Shop/unary_unary"),
        (
            {"key": lambda call: (call.method, dict(tuple(call.metadata))["secret"])},
            ("/test.Shop/unary_unary", MARKER),
        ),
    ],
)
async def test_a_group_opens_one_key_at_a_time(form, open_channel, clock, rules, key):
    group = BreakerGroup("shop", trip=ConsecutiveFailures(1), clock=clock)
    channel = open_channel(group, **rules)
    await form.attempt(channel, "fail")
    assert list(group) == [key]
    with pytest.raises(CircuitOpenError):
        await form.call(channel)
    await form.call(channel, service="test.Bank")


@unary
async def test_health_checks_and_reflection_bypass_an_open_circuit(
    form, open_channel, make_breaker
):
    breaker = make_breaker()
    breaker.force_open()
    channel = open_channel(breaker)
    with pytest.raises(grpc.RpcError) as raised:
        await resolved(health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()))
    assert raised.value.code() is StatusCode.UNIMPLEMENTED  # The server's own answer.
    for version in ("v1", "v1alpha"):
        service = f"grpc.reflection.{version}.ServerReflection"
        assert await form.attempt(channel, "succeed", service=service) is StatusCode.UNIMPLEMENTED
    assert counts(breaker) == {}


@unary
@pytest.mark.parametrize("name", ["test.Shop", "test.Shop/unary_unary", "/test.Shop/unary_unary"])
async def test_bypass_can_be_replaced(form, open_channel, make_breaker, name):
    breaker = make_breaker()
    breaker.force_open()
    channel = open_channel(breaker, bypass=[name])
    await form.call(channel)
    with pytest.raises(CircuitOpenError):
        await form.call(channel, service="grpc.health.v1.Health")


@unary
async def test_a_serialiser_need_not_be_hashable(form, open_channel, make_breaker):
    class Serialiser(list):
        def __call__(self, request):
            return request

    breaker = make_breaker()
    await form.call(open_channel(breaker), serialiser=Serialiser([1]))
    assert counts(breaker) == {"success": 1}


@unary
async def test_stubs_of_one_method_keep_their_own_serialisers(form, open_channel, make_breaker):
    channel = open_channel(make_breaker())
    assert await form.attempt(channel, "succeed") is StatusCode.OK
    assert await form.attempt(channel, "", serialiser=lambda _: b"decline") is StatusCode.NOT_FOUND


def retry_info(seconds):
    status = Status()
    status.details.add().Pack(RetryInfo(retry_delay={"seconds": seconds}))
    return STATUS, status.SerializeToString()


@unary
@pytest.mark.parametrize(
    ("trailer", "wait"),
    [
        ((PUSHBACK, "25000"), 25),
        ((PUSHBACK, "100"), 10),
        ((PUSHBACK, "86400000"), 60),
        ((PUSHBACK, "-1"), 10),
        ((PUSHBACK, "soon"), 10),
        (retry_info(30), 30),
        (retry_info(2**62), 60),
        (retry_info(-5), 10),
        ((STATUS, b"\xff\xfe garbage"), 10),
    ],
)
async def test_pushback_lengthens_the_wait_and_garbage_is_harmless(
    form, server, open_channel, make_breaker, trailer, wait
):
    breaker = make_breaker()
    fail(breaker, 2)
    server.trailers = (trailer,)
    assert await form.attempt(open_channel(breaker), "fail") is StatusCode.UNAVAILABLE
    assert breaker.snapshot().retry_after == wait


@pytest.mark.parametrize("value", ["nan", "9" * 400, "9" * 5000, b"\xff", None])
def test_pushback_that_is_no_number_asks_for_no_wait(value):
    assert grpc_retry_after([(PUSHBACK, value), (STATUS, value)]) == 0


@pytest.mark.parametrize("module", [tripwatch.grpc, tripwatch.grpc.aio])
@pytest.mark.parametrize(
    ("breakers", "rules", "error", "words"),
    [
        (str, {}, TypeError, "give a CircuitBreaker"),
        (CircuitBreaker, {"key": "method"}, ValueError, "give a BreakerGroup"),
        (BreakerGroup, {"key": "host"}, ValueError, "'service', 'method'"),
        (BreakerGroup, {"key": 3}, TypeError, "give a function"),
        (CircuitBreaker, {"timeout": 3}, TypeError, "no option 'timeout'"),
        (CircuitBreaker, {"failure_codes": ["INTERNAL"]}, TypeError, "set of StatusCode"),
        (CircuitBreaker, {"failure_codes": StatusCode.INTERNAL}, TypeError, "set of StatusCode"),
        (CircuitBreaker, {"failure_codes": [StatusCode.OK]}, ValueError, "failure_if"),
        (CircuitBreaker, {"bypass": "test.Shop"}, TypeError, "set of str"),
    ],
)
def test_bad_options_are_refused_at_once(module, breakers, rules, error, words):
    with pytest.raises(error, match=words):
        module.interceptors(breakers("test"), **rules)


def test_the_users_own_backoff_cap_stands():
    cap, other = "grpc.max_reconnect_backoff_ms", ("grpc.enable_retries", 0)
    lookups = ("grpc.dns_min_time_between_resolutions_ms", 1000)
    assert channel_options([other]) == [other, (cap, 1000), lookups]
    assert channel_options(((cap, 9000),)) == [(cap, 9000), lookups]


@pytest.mark.parametrize(
    ("target", "fields"),
    [
        ("shop:50051", ["shop", 50051]),
        ("shop", ["shop"]),
        ("dns:///shop:443", ["shop", 443]),
        ("dns://resolver:53/shop:443", ["shop", 443]),
        ("[::1]:50051", ["::1", 50051]),
        ("unix:///run/shop.sock", ["unix:///run/shop.sock"]),
    ],
)
def test_the_target_gives_the_servers_address_and_port(target, fields):
    assert list(server_fields(target).values()) == fields
