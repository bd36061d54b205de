"""What happens to the services that the dashboard is drawn for."""

import math
import random
from datetime import UTC, datetime

from tests.grafana.simulation import Answer, Process, Simulation, healthy

EPOCH = int(datetime(2026, 3, 10, 3, 0, tzinfo=UTC).timestamp())
ODD_NAMES = ["007", "1e3", "a+b&c=d#e", 'say "hi" \\ $price', "<b>x</b>, (y|z).*", "платежи/é"]


class QuotaExceeded(Exception):
    pass


class ServiceUnavailableException(Exception):
    pass


def simulation(minutes, interval=15):
    return Simulation(minutes=minutes, interval=interval, epoch=EPOCH)


def down(start, end=math.inf, *, error=ConnectionError, otherwise=healthy):
    return lambda second: Answer(error()) if start <= second < end else otherwise(second)


def hanging(start):
    return lambda second: Answer(seconds=math.inf) if second >= start else Answer()


def noisy(share):
    """Times out on this share of the calls."""
    chance = random.Random(1)
    return lambda second: Answer(TimeoutError(), 0.3) if chance.random() < share else Answer()


def over_quota(start, end=math.inf, *, quota):
    """Serves `quota` calls a second, and refuses the rest."""
    tokens, filled_at = quota, 0

    def answer(second):
        nonlocal tokens, filled_at
        tokens, filled_at = min(quota, tokens + (second - filled_at) * quota), second
        if start <= second < end and tokens < 1:
            return Answer(QuotaExceeded())
        tokens = max(0, tokens - 1)
        return Answer()

    return answer


def healthy_service():
    world = simulation(15)
    shop = Process(world, "shop", "shop-1", "shop-2")
    shop.breaker("catalog", rate=5, dependency=noisy(0.02))
    shop.breaker("payments", rate=2)
    shop.breaker("unused")
    return world.run()


OUTAGE_AT = 593


def outage_over_background_errors(interval):
    """Payments has always timed out now and then. It goes down just before a sample."""
    world = simulation(17, interval)
    shop = Process(world, "shop", *(f"shop-{number}" for number in range(1, 6)))
    shop.breaker("payments", rate=19, dependency=down(OUTAGE_AT, otherwise=noisy(0.02)))
    shop.breaker("catalog", rate=19)
    return world.run()


def second_outage(interval):
    """Stock is slow, recovers, and then fails for another reason."""

    def slow_at_first(second):
        return Answer(seconds=0.3) if 60 <= second < 200 else Answer()

    world = simulation(6, interval)
    dependency = down(290, error=ConnectionResetError, otherwise=slow_at_first)
    Process(world, "shop", "shop-1").breaker("stock", rate=5, dependency=dependency, slow_after=0.1)
    return world.run()


def hang():
    world = simulation(15)
    shop = Process(world, "shop", "shop-1", "shop-2")
    shop.breaker("catalog", rate=2)
    shop.breaker("search", rate=10, dependency=hanging(600))
    return world.run()


def throttling():
    world = simulation(15)
    shop = Process(world, "shop", "shop-1", "shop-2")
    shop.breaker("catalog", rate=2)
    shop.breaker("geocoder", rate=40, dependency=over_quota(600, quota=10))
    return world.run()


def forced_and_shadow():
    """One circuit in each condition that is not an outage of real traffic."""
    world = simulation(15)
    shop = Process(world, "shop", "shop-1")
    world.at(310, shop.breaker("legacy", rate=3).force_open)
    world.at(430, shop.breaker("pinned", rate=1).force_closed)
    shop.breaker("trial", rate=4, dependency=down(500), shadow=True)
    shop.breaker("ramping", rate=4, dependency=down(700, 800), ramp_up=400)
    nightly = shop.breaker("nightly")
    world.every(0.1, lambda: nightly.admit().fail(ConnectionError()), start=100, end=100.75)
    return world.run()


def odd_names():
    world = simulation(5)
    shop = Process(world, "shop/web", "10.0.0.7:9464")
    for name in ODD_NAMES:
        shop.breaker(name, rate=2, dependency=down(100))
    return world.run()


def long_names():
    """Names as long as those of real hosts, errors and Kubernetes pods."""
    world = simulation(5)
    pod = Process(world, "checkout-service", "checkout-service-7d9f8b6c5d-x2x4k-17")
    for name in ("sqs.eu-central-1.amazonaws.com", "payments.svc.cluster.local:8443"):
        pod.breaker(name, rate=2, dependency=down(100, error=ServiceUnavailableException))
    return world.run()


def since_yesterday():
    world = Simulation(minutes=15, interval=60, epoch=EPOCH - 3 * 3600 - 600)
    Process(world, "shop", "shop-1").breaker("db", rate=2, dependency=down(100))
    return world.run()


def restarted():
    """An instance with a bad password is replaced at 5 minutes by one that works."""
    world = simulation(9, 60)
    broken = Process(world, "shop", "old", end=300)
    broken.breaker("db", rate=2, dependency=down(0, error=PermissionError))
    Process(world, "shop", "new", start=300).breaker("db", rate=2)
    return world.run()


def workers():
    """Three workers share one instance's port, and one of them cannot reach the database."""
    world = simulation(5)
    for slot in "012":
        worker = Process(world, "shop", "shop-1", worker_slot=slot)
        worker.breaker("db", rate=2, dependency=down(100) if slot == "1" else healthy)
    return world.run()


FLEET_OPEN = [f"service-{number}" for number in range(91, 100)]
FLEET_BLIPS = [f"service-{number:02}" for number in range(15)]


def large_fleet(*, durations=False):
    """100 breakers on 20 instances. The open circuits come last by name, and old blips first.

    The last one is open on one instance only, and the others reject more the higher their number.
    """
    world = simulation(60, 60)
    usual = Process(world, "shop", *(f"shop-{n:02}" for n in range(19)), durations=durations)
    odd = Process(world, "shop", "shop-19", durations=durations)
    for process in (usual, odd):
        for number in range(100):
            name, rate, dependency = f"service-{number:02}", 0.05, healthy
            if name in FLEET_BLIPS:
                rate, dependency = 0.5, down(600, 900)
            elif name in FLEET_OPEN and (process is odd or name != FLEET_OPEN[-1]):
                rate, dependency = (number - 88) / 4, down(3300)
            process.breaker(name, rate=rate, dependency=dependency, open_for=30)
    return world.run()


def bad_night():
    """The README's picture: an outage, a throttled neighbour, and a circuit forced open."""
    world = simulation(30)
    usual = Process(world, "checkout", *(f"checkout-{number}" for number in range(1, 6)))
    odd = Process(world, "checkout", "checkout-6")
    for process in (usual, odd):
        payments = down(1370 + 3 * (process is usual), otherwise=noisy(0.02))
        process.breaker("payments", rate=16, dependency=payments)
        process.breaker("geocoder", rate=30, dependency=over_quota(1130, quota=12))
        process.breaker("inventory", rate=8, dependency=down(400, 520, error=TimeoutError))
        process.breaker("search", rate=5, dependency=hanging(1600) if process is odd else healthy)
        process.breaker("fraud-check", rate=3, dependency=down(1500), shadow=True)
        process.breaker("catalog", rate=20, dependency=noisy(0.01))
        process.breaker("sessions", rate=20)
        world.at(860, process.breaker("recommendations", rate=2).force_open)
    return world.run()
