"""FastAPI, Django and Flask answer 503 for a rejection, however it is wrapped."""

import asyncio
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from wsgiref.simple_server import make_server

import fastapi
import httpx2
import openai
import pytest
import requests
import uvicorn
from django.core.handlers.wsgi import WSGIHandler
from django.http import Http404, HttpResponse
from django.test import override_settings
from django.urls import path
from werkzeug.exceptions import NotFound

from tests.http.server import Server
from tests.libraries.support import set_up_django
from tests.support import boom, eventually, fail
from tripwatch.http.httpx import guard_client


@contextmanager
def serving_wsgi(application):
    with make_server("127.0.0.1", 0, application) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@contextmanager
def in_fastapi(recipes, view):
    recipes.api.get("/")(lambda: view(fastapi.HTTPException(404)))
    config = uvicorn.Config(recipes.api, "127.0.0.1", 0, log_config=None, lifespan="off")
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        eventually(lambda: server.started)
        yield server.servers[0].sockets[0].getsockname()[1]
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def in_django(recipes, view, is_async=False):
    def sync_view(request):
        return HttpResponse(view(Http404()))

    async def async_view(request):
        return await asyncio.to_thread(sync_view, request)

    set_up_django()
    urls = [path("", async_view if is_async else sync_view)]
    project = SimpleNamespace(Answer503=recipes.Answer503, urlpatterns=urls, __spec__=None)
    with (
        pytest.MonkeyPatch.context() as patch,
        override_settings(MIDDLEWARE=["shop.Answer503"], ROOT_URLCONF="shop"),
    ):
        patch.setitem(sys.modules, "shop", project)
        with serving_wsgi(WSGIHandler()) as port:
            yield port


def in_async_django(recipes, view):
    return in_django(recipes, view, is_async=True)


def in_flask(recipes, view):
    recipes.site.get("/")(lambda: view(NotFound()))
    return serving_wsgi(recipes.site)


@pytest.mark.parametrize("serving", [in_fastapi, in_django, in_async_django, in_flask])
def test_only_a_rejection_becomes_503(recipes, serving, make_breaker, clock, caplog):
    breaker = make_breaker("secret-name")
    fail(breaker, 3)
    clock.advance(2.5)

    def through_an_sdk(not_found):
        client = guard_client(httpx2.Client(verify=False), breaker)
        with Server() as provider:
            options = {"base_url": provider.url, "api_key": "dummy", "max_retries": 0}
            openai.OpenAI(http_client=client, **options).models.list()

    async def in_a_task_group():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(breaker.acall(asyncio.sleep, 0))

    def get(action):
        actions.append(action)
        return requests.get(f"http://127.0.0.1:{port}/")

    actions = []
    with serving(recipes, lambda not_found: actions.pop()(not_found)) as port:
        for rejected in (breaker(str), through_an_sdk, lambda _: asyncio.run(in_a_task_group())):
            response = get(rejected)
            assert (response.status_code, response.headers["Retry-After"]) == (503, "8")
            assert "secret-name" not in response.text
        assert get(lambda _: "fine").status_code == 200
        assert get(boom).status_code == 404
        assert not any(record.exc_info for record in caplog.records)
        assert get(lambda _: 1 / 0).status_code == 500
        eventually(lambda: "ZeroDivisionError" in caplog.text)
