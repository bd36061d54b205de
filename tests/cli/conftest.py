from tests.fleet.fixtures import fleet, redis_server  # noqa: F401
