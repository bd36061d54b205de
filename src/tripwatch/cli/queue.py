"""`tripwatch queue`: list, retry and discard the deferred calls that were set aside."""

import argparse
import json
import os
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tripwatch.cli.parser import fail, hide_urls
from tripwatch.core.checks import printable
from tripwatch.fallbacks import DeferredCall, Queue, QueueError, RabbitMQQueue, SQLiteQueue

URL_VARIABLE = "TRIPWATCH_RABBITMQ_URL"

_HELP = {
    "list": "show the calls that are set aside, and why",
    "retry": "make set-aside calls wait again, for the application to replay",
    "discard": "delete set-aside calls for good",
}


def add_commands(commands: Any) -> None:
    queue = commands.add_parser("queue", help="list, retry or discard set-aside calls")
    actions = queue.add_subparsers(required=True, metavar="ACTION")
    for action, summary in _HELP.items():
        parser = actions.add_parser(action, help=summary, description=summary)
        parser.set_defaults(run=_run, action=action)
        place = parser.add_mutually_exclusive_group()
        place.add_argument("--sqlite", metavar="PATH", help="the queue's file")
        place.add_argument("--rabbitmq", metavar="URL", help=f"its broker (or ${URL_VARIABLE})")
        parser.add_argument("--name", default="tripwatch", help="its name there (%(default)s)")
        if action == "list":
            parser.add_argument("--limit", type=int, default=100, help="how many (%(default)s)")
            parser.add_argument("--arguments", action="store_true", help="show their arguments")
            parser.add_argument("--json", action="store_true", help="print one line of JSON")
        else:
            parser.add_argument("ids", nargs="*", metavar="ID", help="as `list` shows it")
            parser.add_argument("--all", action="store_true", help="every set-aside call")


def _run(arguments: argparse.Namespace) -> int:
    if arguments.action != "list" and bool(arguments.ids) == arguments.all:
        return fail("give either the ids of calls or --all", status=2)
    try:
        with _open(arguments) as queue:
            return (_list if arguments.action == "list" else _change)(queue, arguments)
    except (ModuleNotFoundError, ValueError) as error:
        return fail(str(error), status=2)
    except (QueueError, OSError) as error:
        return fail(str(error))


def _open(arguments: argparse.Namespace) -> Queue:
    """A mistyped path or name must not make a new queue, which would look like an empty one."""
    if arguments.sqlite is not None:
        if not Path(arguments.sqlite).expanduser().is_file():
            raise QueueError(f"there is no file {printable(hide_urls(arguments.sqlite))}")
        return SQLiteQueue(arguments.sqlite)
    url = os.environ.get(URL_VARIABLE) if arguments.rabbitmq is None else arguments.rabbitmq
    if not url:
        raise ValueError(f"no queue is given; use --sqlite PATH, --rabbitmq URL or ${URL_VARIABLE}")
    with RabbitMQQueue(url, name=arguments.name) as queue:
        if not queue.exists():
            raise QueueError(f"the broker has no queue {arguments.name!r}; give its --name")
    return queue


def _change(queue: Queue, arguments: argparse.Namespace) -> int:
    ids, is_retry = set(arguments.ids), arguments.action == "retry"
    if ids:
        found = queue.retry(*ids) if is_retry else queue.discard(*ids)
    else:
        found = queue.retry_all() if is_retry else queue.discard_all()
    print(f"{found} call{'s' * (found != 1)} {'will be replayed' if is_retry else 'discarded'}")
    if found < len(ids):
        return fail(f"{len(ids) - found} of the ids matched no set-aside call")
    return 0


def _list(queue: Queue, arguments: argparse.Namespace) -> int:
    depth = queue.depth()
    calls = [_describe(call, arguments.arguments) for call in queue.set_aside(arguments.limit)]
    with suppress(BrokenPipeError):
        if arguments.json:
            print(json.dumps({"queue": queue.name, **asdict(depth), "calls": calls}))
            return 0
        for call in calls:
            words = (call["id"], _date(call["stored_at"]), call["function"] or "?", call["reason"])
            print(*map(printable, words), sep="  ")
            if arguments.arguments:
                # As JSON, which escapes whatever could steer a terminal.
                shown = {key: call[key] for key in ("args", "kwargs", "unreadable") if key in call}
                print("   ", json.dumps(shown))
        more = f" ({len(calls)} shown; raise --limit)" if len(calls) < depth.set_aside else ""
        print(f"{depth.set_aside} set aside{more}, {depth.waiting} waiting")
    return 0


def _describe(call: DeferredCall, with_arguments: bool) -> dict[str, Any]:
    keys = ["id", "function", "stored_at", "failures", "reason"]
    described = {key: getattr(call, key) for key in keys}
    if not with_arguments:
        return described
    if call.unreadable is not None:
        return described | {"unreadable": call.unreadable.decode(errors="backslashreplace")}
    return described | {"args": call.args, "kwargs": call.kwargs}


def _date(unix_time: float) -> str:
    with suppress(ValueError, OverflowError, OSError):
        if unix_time:
            return f"{datetime.fromtimestamp(unix_time, UTC):%Y-%m-%dT%H:%M:%SZ}"
    return "?"
