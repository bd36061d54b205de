"""One small service for gunicorn, uvicorn and Celery. It notes each call in a file of its own."""

import os

if os.environ.get("APP_PATCHES_GEVENT"):
    import gevent.monkey

    gevent.monkey.patch_all()

import tripwatch
from tripwatch.fleet import RedisStore

tripwatch.setup_telemetry("shop", prometheus_port=int(os.environ["APP_PORT"]), log_level="error")
store = RedisStore(url, namespace="shop") if (url := os.environ.get("APP_STORE")) else None
prices = tripwatch.CircuitBreaker("prices", store=store)
_calls = os.open(os.environ["APP_CALLS"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def work():
    try:
        outcome = prices.call(lambda: "success")
    except tripwatch.RejectedError:
        outcome = "rejected"
    os.write(_calls, f"{os.getpid()} {outcome}\n".encode())


def wsgi(environ, start_response):
    work()
    start_response("200 OK", [])
    return []


async def asgi(scope, receive, send):
    work()
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body"})


if broker := os.environ.get("APP_BROKER"):
    from celery import Celery

    celery = Celery(broker=broker)
    task = celery.task(work, name="work")
