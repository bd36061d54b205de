"""Stand-ins for S3, OpenAI and Anthropic on loopback, and the manual's recipes run against them."""

import json
import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import boto3
import botocore.loaders
import botocore.session

from tests.http.server import Server
from tests.test_docs import ROOT, examples

PAGE = ROOT / "docs/sdks.md"
MESSAGES = [{"role": "user", "content": "hello"}]


def aws_variables(url):
    """With these, any boto3 client has dummy credentials and talks only to `url`."""
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def streams(*events, is_cut=False):
    """An answer made of server-sent events."""

    def answer(handler):
        handler.read_upload()
        handler.head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = f"{name}data: {json.dumps(event)}\n\n".encode()
            handler.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        handler.hang_up() if is_cut else handler.wfile.write(b"0\r\n\r\n")

    return answer


def refuses(status):
    def answer(handler):
        handler.read_upload()
        handler.reply(status, b'{"error": {"message": "no"}}', {"retry-after-ms": "1"})

    return answer


def openai_events(*texts):
    deltas = [{"role": "assistant", "content": ""}, *({"content": text} for text in texts)]
    return [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]


def anthropic_events(*texts):
    usage = {"input_tokens": 1, "output_tokens": 1}
    return [
        {"type": "message_start", "message": {"role": "assistant", "content": [], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *(
            {
                "type": "content_block_delta",
                "index": 0,
                "delta": {"type": "text_delta", "text": text},
            }
            for text in texts
        ),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_stop"},
    ]


# Loading the service models is most of the cost of a client, so the sessions share them.
_AWS_MODELS = botocore.loaders.create_loader()


def new_aws_session():
    session = botocore.session.get_session()
    session.register_component("data_loader", _AWS_MODELS)
    return boto3.Session(botocore_session=session)


@contextmanager
def recipes():
    """The names that the page defines, beside the three servers that its clients talk to."""
    with Server() as s3, Server() as openai, Server() as anthropic:
        openai.answer = streams(*openai_events("from the ", "first"))
        anthropic.answer = streams(*anthropic_events("from the ", "second"))
        environment = aws_variables(s3.url) | {
            "OPENAI_BASE_URL": openai.url,
            "OPENAI_API_KEY": "dummy",
            "ANTHROPIC_BASE_URL": anthropic.url,
            "ANTHROPIC_API_KEY": "dummy",
        }
        names = {"__name__": "recipes"}
        with (
            mock.patch.dict(os.environ, environment, clear=True),
            mock.patch("boto3.DEFAULT_SESSION", new_aws_session()),
        ):
            exec(examples(PAGE), names)
            page = SimpleNamespace(
                **names, s3_server=s3, first_server=openai, second_server=anthropic
            )
            try:
                yield page
            finally:
                for client in (page.s3, page.first, page.second, page.gpt, page.claude):
                    client.close()
