"""What is particular to requests."""

import copy
import gzip
import io
import pickle
import random
import shutil
from functools import partial

import pytest
import requests
import urllib3

from tests.http.clients import Requests
from tests.http.server import Handler
from tests.support import counts
from tripwatch import CircuitBreaker

READERS = {
    "content": lambda response: response.content,
    "lines": lambda response: b"".join(response.iter_lines()),
    "raw": lambda response: response.raw.read(),
    "read1": lambda response: b"".join(iter(partial(response.raw.read1, 3), b"")),
    "buffered": lambda response: io.BufferedReader(response.raw).read(),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("chunked", [False, True])
def test_every_way_of_reading_the_body_is_watched(server, make_breaker, read, chunked):
    breaker = make_breaker()
    session, begin = Requests(breaker).client, partial(Handler.begin_body, chunked=chunked)
    server.does(begin, Handler.end_body)
    kept = session.get(server.url, stream=True)
    assert (read(kept), counts(breaker)) == (b"firstlast.", {"success": 1})

    server.does(begin, Handler.hang_up)
    with pytest.raises((requests.RequestException, urllib3.exceptions.ProtocolError)):
        read(session.get(server.url, stream=True))
    assert counts(breaker) == {"success": 1, "failure": 1}


def test_raw_is_still_urllib3s_response(server, make_breaker):
    server.replies(body=gzip.compress(b"text"), headers={"Content-Encoding": "gzip"})
    raw = Requests(make_breaker()).client.get(server.url, stream=True).raw
    raw.decode_content = True
    shutil.copyfileobj(raw, copied := io.BytesIO())
    assert isinstance(raw, urllib3.HTTPResponse)
    assert copied.getvalue() == b"text"


def test_failure_if_may_read_the_body(server, make_breaker):
    breaker = make_breaker(failure_if=lambda response: "error" in response.json())
    session, kept = Requests(breaker).client, []
    for body in (b'{"error": 1}', b"{}"):
        server.replies(body=body)
        kept.append(session.get(server.url))
        assert kept[-1].content == body
    assert counts(breaker) == {"failure": 1, "success": 1}


def test_the_adapters_own_retries_are_one_call(server, make_breaker):
    breaker = make_breaker()
    session = Requests(breaker, max_retries=urllib3.Retry(2, status_forcelist=[503])).client
    server.replies(503)
    with pytest.raises(requests.exceptions.RetryError):
        session.get(server.url)
    assert len(server.peers) == 3
    server.does(Handler.hang)
    with pytest.raises(requests.ConnectionError):
        session.get(server.url, timeout=0.05)
    assert counts(breaker) == {"failure": 1, "timeout": 1}


@pytest.mark.parametrize("timeout", [(600, None), urllib3.Timeout(read=600)])
def test_every_form_of_timeout_is_shortened(server, make_breaker, timeout):
    server.does(Handler.hang)
    with pytest.raises(requests.Timeout):
        Requests(make_breaker(timeout=0.05)).client.get(server.url, timeout=timeout)


@pytest.mark.parametrize("timeout", ["3", (1, 2, 3), -1])
def test_a_bad_timeout_is_the_callers_fault(server, make_breaker, timeout):
    breaker = make_breaker(timeout=5)
    with pytest.raises(ValueError, match=r"(?i)timeout"):
        Requests(breaker).client.get(server.url, timeout=timeout)
    assert counts(breaker) == {"ignored": 1}


def test_the_pools_options_are_kept(make_breaker):
    session = Requests(make_breaker(), pool_maxsize=3, pool_block=True).client
    options = session.adapters["http://"].poolmanager.connection_pool_kw
    assert (options["maxsize"], options["block"]) == (3, True)


def test_a_response_pickles_and_a_copy_of_a_session_shares_its_circuit(server):
    breaker = CircuitBreaker("api")
    session = Requests(breaker).client
    assert pickle.loads(pickle.dumps(session.get(server.url))).content == b"fine"
    for twin in (pickle.loads(pickle.dumps(session)), copy.deepcopy(session)):
        twin.get(server.url)
    assert counts(breaker) == {"success": 3}


def test_a_body_that_never_ends_or_pauses_is_cut_off(server, make_breaker):
    def flood(handler):
        handler.head(200, {"Transfer-Encoding": "chunked"})
        while True:
            handler.wfile.write(b"1\r\n.\r\n" * 10_000)

    breaker, server.answer = make_breaker(timeout=0.2), flood
    with pytest.raises(Requests.timeout_error):
        Requests(breaker).client.get(server.url)
    assert counts(breaker) == {"timeout": 1}


def test_a_compressed_body_is_whole_under_a_timeout(server, make_breaker):
    text = random.Random(0).randbytes(50_000) + bytes(500_000)
    server.replies(body=gzip.compress(text), headers={"Content-Encoding": "gzip"})
    assert Requests(make_breaker(timeout=60)).client.get(server.url).content == text
