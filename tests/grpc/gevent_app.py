"""A WSGI application whose breaker is made while gunicorn preloads it, before gevent patches."""

import os
from functools import cache

import grpc
from grpc.experimental.gevent import init_gevent

import tripwatch.grpc

breaker = tripwatch.CircuitBreaker("shop", trip=tripwatch.ConsecutiveFailures(1000), timeout=1)


@cache
def channel():
    """gRPC works under gevent only if it is told so in the worker, before any channel is made."""
    init_gevent()
    return tripwatch.grpc.insecure_channel(os.environ["TARGET"], breaker)


def application(environ, start_response):
    _, shape, behaviour = environ["PATH_INFO"].split("/")
    request, status = behaviour.encode(), grpc.StatusCode.OK
    method = getattr(channel(), shape)(f"/test.Shop/{shape}")
    try:
        list(method(iter([request]) if shape.startswith("stream") else request))
    except grpc.RpcError as error:
        status = error.code()
    start_response("200 OK", [])
    return [status.name.encode()]
