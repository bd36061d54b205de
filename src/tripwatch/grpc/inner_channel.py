"""What our sync channels put beneath the interceptor, to do what an interceptor cannot."""

import threading
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import grpc

from tripwatch.grpc.sync_calls import PendingCall
from tripwatch.grpc.uploads import Requests


class InnerChannel:
    def __init__(self, channel: grpc.Channel) -> None:
        self._channel = channel
        self._unary_unary = lru_cache(maxsize=1024)(channel.unary_unary)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_channel"), name)

    def unary_unary(self, *args: Any, **kwargs: Any) -> Any:
        """Under an interceptor gRPC builds the method anew for each call, at 5% of its cost."""
        try:
            return self._unary_unary(*args, **kwargs)
        except TypeError:  # The serialiser cannot be hashed.
            return self._channel.unary_unary(*args, **kwargs)

    def stream_unary(self, *args: Any, **kwargs: Any) -> Any:
        """A blocking upload cannot be cancelled, so under our timeout it is made as a future."""
        method = self._channel.stream_unary(*args, **kwargs)

        def with_call(requests: Any, **options: Any) -> Any:
            if not isinstance(requests, Requests) or requests.guarded.idle_timeout is None:
                return method.with_call(requests, **options)
            call = PendingCall(method.future(requests, **options), requests.guarded)
            ended = threading.Event()
            call.add_done_callback(lambda _: ended.set())
            try:
                # `result` would wake for each request sent. Short waits let Ctrl-C in on Windows.
                while not (ended.wait(0.1) or call.done()):
                    pass
                return call.result(), call
            finally:
                call.cancel()  # The wait may have been interrupted, as by Ctrl-C.

        return SimpleNamespace(with_call=with_call, future=method.future)
