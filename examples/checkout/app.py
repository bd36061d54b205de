"""A WSGI service with four dependencies, which knows nothing of circuit breakers."""

import json
import os
from functools import cache

import boto3
import grpc
import openai
import requests
from botocore.config import Config


@cache
def clients():
    """Each worker makes its own, since a gRPC channel does not survive a fork."""
    no_retries = Config(retries={"total_max_attempts": 1})
    return (
        grpc.insecure_channel(os.environ["STOCK_TARGET"]).unary_unary("/shop.Stock/Get"),
        boto3.client("s3", endpoint_url=os.environ["RECEIPTS_URL"], config=no_retries),
        openai.OpenAI(base_url=os.environ["ASSISTANT_URL"], max_retries=0),
    )


def app(environ, start_response):
    get_stock, s3, assistant = clients()
    steps = {
        "stock": lambda: get_stock(b"apples", timeout=10),
        "payments": lambda: requests.get(os.environ["PAYMENTS_URL"], timeout=10).raise_for_status(),
        "receipts": lambda: s3.get_object(Bucket="receipts", Key="1")["Body"].read(),
        "assistant": lambda: assistant.chat.completions.create(
            model="small", messages=[{"role": "user", "content": "Say thank you."}]
        ),
    }
    report = {"worker": os.getpid()}
    for name, step in steps.items():
        try:
            step()
            report[name] = "ok"
        except Exception as error:
            report[name] = type(error).__name__
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps(report).encode() + b"\n"]
