"""The manual's Dask recipe, on a real cluster with a real Redis."""

import socket

import dask
from dask.distributed import Client, LocalCluster

import tripwatch
from tests.redis_server import RedisServer
from tests.support import eventually
from tests.test_docs import ROOT, examples

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_port": 0}


def test_a_dead_dependency_opens_one_circuit_for_all_workers(monkeypatch, tmp_path):
    page = {"__name__": "manual"}
    exec(examples(ROOT / "docs/tasks.md"), page)

    def circuits():
        return [(each.name, each.snapshot()) for each in tripwatch.breakers()]

    with RedisServer(password="hunter2") as redis, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        for variable in ("REDIS_URL", "TRIPWATCH_REDIS_URL"):
            monkeypatch.setenv(variable, redis.url)
        with (
            LocalCluster(
                n_workers=3, threads_per_worker=1, local_directory=tmp_path, **LOOPBACK
            ) as cluster,
            Client(cluster) as client,
        ):
            *busy, idle = client.nthreads()
            with dask.annotate(workers=busy):
                futures = page["fetch_all"](client, dead.getsockname(), list(map(str, range(200))))
            errors = [future.exception() for future in futures]
            [breaker] = [each for each in tripwatch.breakers() if each.name == "catalogue"]
            eventually(lambda: breaker.state != "closed")
            # This worker has sent no call, so only the fleet can have told it.
            assert eventually(
                lambda: client.submit(
                    lambda b: b.state != "closed", breaker, workers=[idle], pure=False
                ).result()
            )
            by_worker = client.run(circuits)

    sent = sum(isinstance(error, ConnectionRefusedError) for error in errors)
    rejected = sum(isinstance(error, tripwatch.CircuitOpenError) for error in errors)
    assert sent + rejected == 200 and 8 <= sent < 100
    for [(name, snapshot)] in by_worker.values():
        assert name == "catalogue" and snapshot.state != "closed"
    assert sum(by_worker[idle][0][1].calls.values()) == 0
