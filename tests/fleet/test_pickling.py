import copy
import os
import pickle

import pytest
import redis

from tests.redis_server import RedisServer
from tests.support import run_python
from tripwatch import CircuitBreaker
from tripwatch.fleet import Quorum, RedisStore

LOAD = """
    import pickle, sys
    from tests.support import eventually

    try:
        first, second, breaker = (pickle.loads(bytes.fromhex(each)) for each in sys.argv[1:])
    except ValueError as error:
        sys.exit(print(error))
    assert first is second
    eventually(lambda: first.connected)
    print(first._quorum.processes, breaker.call(str, "called"))
"""


def load(store, url=""):
    pickles = [pickle.dumps(each) for each in (store, store, CircuitBreaker("api", store=store))]
    assert b"hunter2" not in b"".join(pickles)
    environment = os.environ | {"TRIPWATCH_REDIS_URL": url}
    return run_python(LOAD, *(each.hex() for each in pickles), env=environment).stdout


def test_with_no_password_a_store_needs_no_variable(redis_server):
    with RedisStore(redis_server.url, "shop", quorum=Quorum(processes=5)) as store:
        assert pickle.loads(pickle.dumps(store)) is copy.deepcopy(store) is store
        assert load(store) == "5 called\n"


@pytest.mark.parametrize("form", ["user information", "query", "client"])
def test_the_password_comes_from_the_variable_which_must_name_the_same_redis(form):
    with RedisServer(password="hunter2") as server:
        given = {
            "user information": server.url,
            "query": f"redis://127.0.0.1:{server.port}?password=hunter2",
            "client": redis.Redis.from_url(server.url),
        }
        with RedisStore(given[form], "shop") as store:
            assert load(store, server.url) == "2 called\n"
            fix = f"set TRIPWATCH_REDIS_URL to a URL for database 0 at 127.0.0.1:{server.port}\n"
            assert load(store, f"{server.url}/1" if form == "query" else "").endswith(fix)
