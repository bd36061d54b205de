"""Fallbacks on the routes of real web frameworks."""

import warnings

import flask
import httpx
import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request
from django.template.backends.django import DjangoTemplates
from django.template.response import SimpleTemplateResponse
from fastapi import APIRouter, FastAPI, Request, Response
from flask.views import MethodView

from tests.libraries.support import set_up_django
from tests.support import boom, run_python
from tripwatch import fallback
from tripwatch.fallbacks import Default, LastGood, names

NOTHING = "nothing kept"


@pytest.fixture
def breaker(make_breaker):
    return make_breaker()


@pytest.fixture
async def client(breaker):
    app = FastAPI()

    @app.api_route("/prices/{sku}", methods=["GET", "POST"])
    @fallback(LastGood(shared=True), Default(NOTHING))
    @breaker
    async def price(request: Request, sku: str):
        return f"{sku} for {request.headers.get('x-account')}"

    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        yield client


async def test_a_route_that_takes_a_request_answers_the_same_request_only(client, breaker):
    async def get(path="/prices/tea", account="ada", trace="1", **more):
        headers = {"X-Account": account, "X-Request-ID": trace, "traceparent": trace, **more}
        return (await client.get(path, headers=headers)).json()

    await get(), breaker.force_open()
    assert await get(trace="2") == "tea for ada"
    others = get(account="bo"), get("/prices/tea?page=2"), get("/prices/ale"), get(cookie="a=b")
    assert [await each for each in others] == [NOTHING] * 4


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_a_request_with_a_body_is_not_kept_and_gets_a_warning(
    client, breaker, signals, method
):
    await client.request(method, "/prices/tea", content=b"1"), breaker.force_open()
    assert (await client.request(method, "/prices/tea", content=b"2")).json() == NOTHING
    assert [each["event"] for each in signals.logs].count(names.UNCACHED_EVENT) == 1


def test_aiohttp_requests_are_compared_in_the_same_way(breaker):
    view = fallback(LastGood(shared=True), Default(NOTHING))(breaker(lambda request: "real"))

    def get(path, user):
        return view(make_mocked_request("GET", path, {"Host": "shop", "Authorization": user}))

    get("/a", "ada"), breaker.force_open()
    assert [get("/a", "ada"), get("/a", "bo"), get("/a?b", "ada")] == ["real", NOTHING, NOTHING]


def test_django_requests_are_compared_in_the_same_way():
    program = """
        from django.conf import settings
        from django.test import RequestFactory
        from tripwatch import CircuitBreaker, fallback
        from tripwatch.fallbacks import Default, LastGood

        settings.configure()
        breaker = CircuitBreaker("b")
        view = fallback(LastGood(shared=True), Default("-"))(breaker(lambda request: "real"))
        get = lambda path, user: view(RequestFactory().get(path, headers={"Authorization": user}))
        get("/a", "ada"), breaker.force_open()
        print(get("/a", "ada"), get("/a", "bo"), get("/a?b", "ada"))
    """
    assert run_python(program).stdout == "real - -\n"


@pytest.mark.parametrize("path", ["/function", "/class"])
def test_a_flask_view_is_keyed_by_its_request_and_an_inner_function_is_not(breaker, path):
    app, guard = flask.Flask("shop"), fallback(LastGood(shared=True), Default(NOTHING))
    inner = guard(breaker(lambda: "inner"))
    app.add_url_rule("/inner", "inner", lambda: inner())
    app.add_url_rule("/function", "function", guard(breaker(lambda: flask.request.args["q"])))

    class Search(MethodView):
        get = guard(breaker(lambda self: flask.request.args["q"]))
        init_every_request = False

    app.add_url_rule("/class", view_func=Search.as_view("class"))

    def get(url, user="ada"):
        return app.test_client().get(url, environ_base={"REMOTE_USER": user}).text

    get(f"{path}?q=tea"), get("/inner?q=tea"), breaker.force_open()
    assert [get(f"{path}?q=tea"), get("/inner?q=ale")] == ["tea", "inner"]
    assert [get(f"{path}?q=ale"), get(f"{path}?q=tea", "bo")] == [NOTHING] * 2


@pytest.mark.parametrize(
    ("second", "kept"),
    [
        (("second", 201), "second"),
        (("second", {"X-Note": "1"}), "second"),
        (("second", 503), "first"),
        (("second", "503 Busy", {}), "first"),
        ((flask.Response("second", 503), {}), "first"),
        (("second", 200, {"set-cookie": "sid=1"}), "first"),
        (("second", [("Set-Cookie", "sid=1")]), "first"),
        (("second", 404), NOTHING),
    ],
)
def test_a_flask_views_tuple_is_judged_as_its_response(breaker, second, kept):
    app, results = flask.Flask("shop"), iter(["first", second])
    guard = fallback(LastGood(shared=True), Default(NOTHING))
    app.add_url_rule("/", "view", guard(breaker(lambda: next(results))))
    seen = [app.test_client().get("/").text for _ in range(2)]
    breaker.force_open()
    assert [*seen, app.test_client().get("/").text] == ["first", "second", kept]


@pytest.mark.parametrize("make", [flask.Response, Response])
@pytest.mark.parametrize("has_cookie", [False, True])
def test_a_response_that_sets_a_cookie_is_not_kept(breaker, make, has_cookie):
    @fallback(LastGood(shared=True), Default(NOTHING))
    @breaker
    def view():
        response = make("welcome")
        if has_cookie:
            response.set_cookie("cart", "1")
        return response

    view(), breaker.force_open()
    assert (view() == NOTHING) is has_cookie


@pytest.mark.parametrize(
    "make",
    [
        FastAPI,
        APIRouter,
        web.RouteTableDef,
        lambda: flask.Flask("shop"),
        lambda: flask.Blueprint("shop", "shop"),
    ],
)
def test_a_fallback_above_a_route_is_pointed_out_when_the_program_starts(make, breaker):
    app = make()
    with pytest.warns(RuntimeWarning, match="below the @app line") as caught:

        @fallback(
            Default(None),
        )
        @app.get("/above")
        @breaker
        async def above(): ...

    assert [each.filename for each in caught] == [__file__]
    with warnings.catch_warnings(action="error"):

        @app.get("/below")
        @fallback(Default(None))
        @breaker
        async def below(): ...

        fallback(Default(None))(below)

        @app.get("/next")
        async def following(): ...


def test_a_default_response_does_not_carry_one_users_session_to_the_next(breaker):
    breaker.force_open()
    app = flask.Flask(__name__)
    app.secret_key = "test"
    down = fallback(Default(flask.Response("try later", 503)))(breaker(boom))

    @app.get("/<user>")
    def page(user):
        if user != "anonymous":
            flask.session["user"] = user
        return down()

    first, second = app.test_client().get("/ada"), app.test_client().get("/anonymous")
    assert "Set-Cookie" in first.headers and "Set-Cookie" not in second.headers
    assert (second.status_code, second.text) == (503, "try later")


def test_nor_does_a_django_response_that_is_not_yet_rendered(breaker):
    breaker.force_open()
    set_up_django()
    template = DjangoTemplates({"NAME": "", "DIRS": [], "APP_DIRS": False, "OPTIONS": {}})
    page = SimpleTemplateResponse(template.from_string("no {{ what }}"), {"what": "prices"})
    down = fallback(Default(page))(breaker(boom))
    down().render().set_cookie("user", "ada")
    second = down().render()
    assert (second.content, second.cookies) == (b"no prices", {})
