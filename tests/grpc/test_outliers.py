"""`outlier_detection`, against several real backends behind one target."""

import asyncio
import json
from contextlib import ExitStack

import grpc
import pytest
from grpc import StatusCode

import tripwatch.grpc
from tests.grpc.forms import UNARY, forms
from tests.grpc.server import Server
from tripwatch import CircuitBreaker
from tripwatch.grpc.channels import channel_options

libraries = forms(lambda form: form.style != "future", among=UNARY)
CONFIG, POLICY = "grpc.service_config", "outlier_detection_experimental"


@pytest.fixture
def backends():
    with ExitStack() as stack:
        yield [stack.enter_context(Server()) for _ in range(3)]


def target_of(backends):
    return "ipv4:" + ",".join(backend.target for backend in backends)


async def call_until_one_is_ejected(form, channel, backends, behaviour):
    """The statuses of 30 calls in a row, of which one backend that was in use got none."""
    async with asyncio.timeout(30):
        while True:
            before = [len(backend.calls) for backend in backends]
            statuses = {await form.attempt(channel, behaviour) for _ in range(30)}
            if all(before) and any(
                len(b.calls) == n for b, n in zip(backends, before, strict=True)
            ):
                return statuses
            await asyncio.sleep(0.1)


@libraries
async def test_a_failing_backend_is_ejected_and_the_users_config_still_applies(
    form, backends, closing
):
    backends[1].behaviour = "fail"
    config = json.dumps({"methodConfig": [{"name": [{}], "maxRequestMessageBytes": 1000}]})
    breaker = CircuitBreaker("shop")
    channel = form.ours.insecure_channel(
        target_of(backends), breaker, [(CONFIG, config)], outlier_detection=True
    )
    statuses = await call_until_one_is_ejected(form, closing(channel), backends, "succeed")
    assert (statuses, breaker.state) == ({StatusCode.OK}, "closed")
    too_large = await form.attempt(channel, "succeed", serialiser=lambda _: bytes(2000))
    assert too_large is StatusCode.RESOURCE_EXHAUSTED


@forms(among=UNARY[:1])
async def test_healthy_refusals_never_eject_every_backend(form, backends, closing):
    channel = closing(
        form.ours.insecure_channel(target_of(backends), CircuitBreaker("b"), outlier_detection=True)
    )
    statuses = await call_until_one_is_ejected(form, channel, backends, "decline")
    assert statuses == {StatusCode.NOT_FOUND}
    before = [len(backend.calls) for backend in backends]
    for _ in range(10):
        await form.call(channel)
    assert sum(len(b.calls) > n for b, n in zip(backends, before, strict=True)) == 2


WEIGHTED = [{"weighted_round_robin": {"blackoutPeriod": "5s"}}]


@pytest.mark.parametrize(
    ("options", "child"),
    [
        ([], [{"round_robin": {}}]),
        ([(CONFIG, json.dumps({"loadBalancingConfig": WEIGHTED}))], WEIGHTED),
        ([(CONFIG, b'{"loadBalancingPolicy": "ROUND_ROBIN"}')], [{"round_robin": {}}]),
        ([("grpc.lb_policy_name", "weighted_round_robin")], [{"weighted_round_robin": {}}]),
    ],
)
@forms(among=UNARY[:1])
async def test_the_users_balancing_policy_is_kept(form, open_channel, make_breaker, options, child):
    [config] = [json.loads(text) for key, text in channel_options(options, True) if key == CONFIG]
    assert config["loadBalancingConfig"][0][POLICY]["childPolicy"] == child
    await form.call(open_channel(make_breaker(), options=options, outlier_detection=True))


def test_the_users_own_outlier_detection_is_left_alone():
    own = (CONFIG, json.dumps({"loadBalancingConfig": [{POLICY: {"interval": "9s"}}]}))
    assert channel_options([own], True) == channel_options([own])


@pytest.mark.parametrize("module", [tripwatch.grpc, tripwatch.grpc.aio])
@pytest.mark.parametrize(
    ("option", "value", "error", "words"),
    [
        ((CONFIG, "{"), True, ValueError, "as JSON text"),
        ((CONFIG, "[]"), True, ValueError, "as JSON text"),
        ((CONFIG, {"methodConfig": []}), True, ValueError, "as JSON text"),
        ((CONFIG, '{"loadBalancingConfig": ["round_robin"]}'), True, ValueError, "as JSON text"),
        (("grpc.lb_policy_name", "pick_first"), True, ValueError, "give round_robin"),
        ((CONFIG, "{}"), {"interval": "1s"}, TypeError, "True or False"),
    ],
)
def test_what_cannot_work_is_refused(module, option, value, error, words):
    arguments = "127.0.0.1:1", grpc.local_channel_credentials(), CircuitBreaker("b"), [option]
    with pytest.raises(error, match=words):
        module.secure_channel(*arguments, outlier_detection=value)
