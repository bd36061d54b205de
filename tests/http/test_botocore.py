"""boto3 against a server on loopback."""

import io
import json
import pickle
from contextlib import suppress
from functools import partial

import pytest
from botocore import exceptions as aws
from botocore.stub import Stubber

from tests.contract import call_spans
from tests.http.server import Handler
from tests.http.test_blame import usually_takes
from tests.support import counts, fail
from tripwatch import BreakerGroup, CircuitBreaker, CircuitOpenError
from tripwatch.http.botocore import guard_client, is_guarded

OBJECT = {"Bucket": "bucket", "Key": "key"}
ITEM = {"TableName": "table", "Key": {"id": {"S": "1"}}}


def s3_error(code):
    return f"<Error><Code>{code}</Code><Message>why</Message></Error>".encode()


@pytest.mark.parametrize(
    ("status", "code", "outcome"),
    [
        (404, "NoSuchKey", "success"),
        (503, "SlowDown", "failure"),
        (500, "InternalError", "failure"),
    ],
)
def test_s3s_errors(aws_client, server, make_breaker, status, code, outcome):
    breaker = make_breaker()
    server.replies(status, s3_error(code))
    with pytest.raises(aws.ClientError, match=code):
        guard_client(aws_client("s3"), breaker).get_object(**OBJECT)
    assert counts(breaker) == {outcome: 1}


def test_an_open_circuit_lets_a_failed_upload_clean_up(aws_client, server, make_breaker):
    breaker = make_breaker()
    fail(breaker, 3)
    server.replies(204, b"")
    reply = guard_client(aws_client("s3"), breaker).abort_multipart_upload(**OBJECT, UploadId="1")
    assert (reply["ResponseMetadata"]["HTTPStatusCode"], counts(breaker)) == (204, {"failure": 3})


def test_an_error_under_the_status_200_is_a_failure(aws_client, server, make_breaker):
    breaker = make_breaker()
    server.replies(200, s3_error("InternalError"))
    with pytest.raises(aws.ClientError):
        guard_client(aws_client("s3"), breaker).copy_object(**OBJECT, CopySource="a/b")
    assert counts(breaker) == {"failure": 1}


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        ("ConditionalCheckFailedException", "success"),
        ("ProvisionedThroughputExceededException", "failure"),
    ],
)
def test_a_400_is_a_failure_only_if_it_is_a_throttle(
    aws_client, server, make_breaker, code, outcome
):
    breaker = make_breaker()
    server.does(
        Handler.read_upload,
        partial(Handler.reply, status=400, body=json.dumps({"__type": code}).encode()),
    )
    with pytest.raises(aws.ClientError, match=code):
        guard_client(aws_client("dynamodb"), breaker).delete_item(**ITEM)
    assert counts(breaker) == {outcome: 1}


@pytest.mark.parametrize("mode", ["legacy", "standard", "adaptive"])
def test_each_attempt_counts_and_a_rejection_is_not_retried(
    aws_client, dead_url, make_breaker, monkeypatch, mode
):
    breaker, sleeps = make_breaker(), []
    monkeypatch.setattr("botocore.endpoint.time.sleep", sleeps.append)
    s3 = aws_client("s3", dead_url, retries={"mode": mode, "total_max_attempts": 9})
    guard_client(s3, breaker)
    for _ in range(2):
        with pytest.raises(CircuitOpenError) as caught:
            s3.get_object(**OBJECT)
    assert (counts(breaker), len(sleeps)) == ({"failure": 3, "rejected": 2}, 3)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, aws.EndpointConnectionError)
        assert "circuit 'test' is open" in str(error) and "CircuitOpenError" in repr(error)
        assert error.kwargs["endpoint_url"] in dead_url


def test_a_download_is_judged_when_its_body_ends(aws_client, server, make_breaker):
    breaker = make_breaker()
    s3 = guard_client(aws_client("s3"), breaker)
    server.does(Handler.begin_body, Handler.end_body)
    body = s3.get_object(**OBJECT)["Body"]
    assert breaker.snapshot().active == 1
    assert (body.read(), counts(breaker)) == (b"firstlast.", {"success": 1})

    server.does(Handler.begin_body, Handler.hang_up)
    for read in (lambda body: body.read(), lambda body: list(body.iter_chunks(2))):
        with pytest.raises((aws.IncompleteReadError, aws.ResponseStreamingError)):
            read(s3.get_object(**OBJECT)["Body"])
    assert counts(breaker) == {"success": 1, "failure": 2}


def test_a_download_that_is_dropped_gives_its_place_back(aws_client, server, make_breaker):
    breaker = make_breaker()
    guard_client(aws_client("s3"), breaker).get_object(**OBJECT)
    assert (counts(breaker), breaker.snapshot().active) == ({"success": 1}, 0)


@pytest.mark.parametrize("steps", [[], [Handler.begin_body]], ids=["head", "body"])
@pytest.mark.parametrize(("ours", "theirs"), [(0.1, 600), (600, 0.1), (None, 0.1)])
def test_silence_ends_at_the_shorter_timeout(aws_client, server, make_breaker, ours, theirs, steps):
    breaker = make_breaker(timeout=ours)
    server.does(*steps, Handler.hang)
    with pytest.raises(aws.ReadTimeoutError):
        s3 = guard_client(aws_client("s3", read_timeout=theirs), breaker)
        s3.get_object(**OBJECT)["Body"].read()
    assert counts(breaker) == {"timeout": 1}


def test_an_impatient_caller_is_ignored_but_not_a_host_that_never_connects(
    aws_client, server, unreachable_url, make_breaker, clock
):
    breaker = make_breaker()
    usually_takes(breaker, clock, 30)
    server.does(Handler.hang)
    with pytest.raises(aws.ReadTimeoutError):
        guard_client(aws_client("s3", read_timeout=0.005), breaker).head_object(**OBJECT)
    assert counts(breaker) == {"success": 10, "ignored": 1}
    with pytest.raises(aws.ConnectTimeoutError):
        s3 = aws_client("s3", unreachable_url, connect_timeout=0.06)
        guard_client(s3, breaker).head_object(**OBJECT)
    assert counts(breaker) == {"success": 10, "ignored": 1, "timeout": 1}


def test_a_proxys_407_is_a_failure(aws_client, server, dead_url, make_breaker):
    breaker = make_breaker()
    server.replies(407)
    s3 = aws_client("s3", dead_url.replace("http", "https"), proxies={"https": server.url})
    with pytest.raises(aws.ProxyConnectionError):
        guard_client(s3, breaker).head_object(**OBJECT)
    assert counts(breaker) == {"failure": 1}


def test_an_upload_is_sent_again_whole_and_its_own_fault_is_ignored(
    aws_client, server, make_breaker, monkeypatch
):
    class Broken(io.BytesIO):
        def read(self, size=-1):
            if breaker.snapshot().active:
                raise ConnectionResetError("the network drive has gone")
            return super().read(size)

    breaker, statuses = make_breaker(), iter([500, 200])
    monkeypatch.setattr("botocore.endpoint.time.sleep", lambda _: None)
    server.does(Handler.read_upload, lambda handler: handler.reply(next(statuses, 200), b""))
    s3 = guard_client(aws_client("s3", retries={"total_max_attempts": 2}), breaker)
    s3.upload_fileobj(io.BytesIO(b"content"), "bucket", "key")
    assert server.uploads == [b"content"] * 2
    with pytest.raises(aws.ConnectionClosedError):
        guard_client(aws_client("s3"), breaker).put_object(**OBJECT, Body=Broken(b"content"))
    assert counts(breaker) == {"failure": 1, "success": 1, "ignored": 1}


def test_what_is_never_sent_is_never_counted(aws_client, make_breaker):
    breaker = make_breaker()
    s3 = guard_client(aws_client("s3"), breaker)
    with pytest.raises(aws.ParamValidationError):
        s3.get_object()
    s3.generate_presigned_url("get_object", OBJECT)
    with Stubber(s3) as stubber:
        stubber.add_response("head_object", {})
        s3.head_object(**OBJECT)
    assert counts(breaker) == {}


def test_guarded_twice_it_counts_once_and_other_clients_are_left_alone(
    aws_client, server, make_breaker, signals
):
    breaker = make_breaker(failure_if=lambda response: response["ContentLength"] == 4)
    s3, other = guard_client(guard_client(aws_client("s3"), breaker), breaker), aws_client("s3")
    for client in (s3, other):
        client.head_object(**OBJECT)
    assert (is_guarded(s3), is_guarded(other), counts(breaker)) == (True, False, {"failure": 1})
    (span,) = call_spans(signals)
    assert span.attributes["http.response.status_code"] == 200


def test_a_group_is_keyed_by_host_or_by_key(aws_client, server):
    hosts, methods = BreakerGroup("hosts"), BreakerGroup("methods")
    s3 = guard_client(aws_client("s3"), hosts)
    guard_client(s3, methods, key=lambda request: request.method).head_object(**OBJECT)
    assert (list(hosts), list(methods)) == ([f"127.0.0.1:{server.port}"], ["HEAD"])


def test_a_shadow_breaker_changes_nothing(aws_client, server, make_breaker):
    breaker = make_breaker(shadow=True)
    fail(breaker, 3)
    guarded, bare = (
        client.get_object(**OBJECT)
        for client in (guard_client(aws_client("s3"), breaker), aws_client("s3"))
    )
    bodies = [(type(body := each.pop("Body")), body.read()) for each in (guarded, bare)]
    assert (guarded, bodies[0]) == (bare, bodies[1])


def test_anything_but_a_client_is_refused(make_breaker):
    with pytest.raises(TypeError, match=r"resource\.meta\.client"):
        guard_client("s3", make_breaker())


@pytest.mark.parametrize(
    ("method", "state"), [("receive_message", "closed"), ("purge_queue", "open")]
)
def test_long_polls_are_no_hang(aws_client, server, clock, method, state):
    breaker = CircuitBreaker("sqs", clock=clock)
    client = guard_client(aws_client("sqs"), breaker)
    for _ in range(10):
        breaker.admit().succeed()
    states = []

    def wait_beside_another_poll(**_):
        clock.advance(0.4)
        states.append(breaker.state)
        if len(states) < 20:
            getattr(client, method)(QueueUrl=server.url)

    client.meta.events.register_last("before-send", wait_beside_another_poll)
    server.does(Handler.read_upload, partial(Handler.reply, body=b"{}"))
    with suppress(CircuitOpenError):
        getattr(client, method)(QueueUrl=server.url)
    assert states[-1] == state
