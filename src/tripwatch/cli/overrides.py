"""`tripwatch open`, `close` and `reset`: steer one circuit in every process."""

import argparse
import getpass
import socket
import sys
from contextlib import suppress
from typing import Any

from tripwatch.cli.connection import add_options, unanswered
from tripwatch.config.durations import read_duration, write_duration
from tripwatch.control.overrides import Override
from tripwatch.control.service import Service
from tripwatch.core.checks import MAX_TEXT

_HELP = {
    "open": "reject a breaker's calls in every process",
    "close": "keep a breaker from tripping in every process",
    "reset": "end an override, and close a breaker with empty counts in every process",
}


def add_commands(commands: Any) -> None:
    for action, summary in _HELP.items():
        parser = commands.add_parser(action, help=summary, description=summary)
        parser.add_argument("name", metavar="NAME", help="as `tripwatch status` shows it")
        parser.set_defaults(action=action, duration=None)
        if action != "reset":
            parser.add_argument(
                "--for",
                dest="duration",
                type=_duration,
                default="1h",
                help="when it ends by itself, such as 90s, 10m or 2h (default: 1h)",
            )
        parser.add_argument("--reason", type=_text, default="", help="why, for the signals")
        parser.add_argument("--by", type=_text, metavar="WHO", help="(default: user@host)")
        add_options(parser, _send_override)


def _duration(text: str) -> float:
    try:
        return max(0.001, read_duration("--for", text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _text(text: str) -> str:
    if len(text) > MAX_TEXT:
        raise argparse.ArgumentTypeError(f"it is too long; give at most {MAX_TEXT} characters")
    return text


def _send_override(service: Service, arguments: argparse.Namespace) -> None:
    name, action, duration = arguments.name, arguments.action, arguments.duration
    override = Override.new(action, duration, arguments.reason, arguments.by or _who())
    circuit = service.override(name, override)
    count = sum(circuit.processes.values()) if circuit else 0
    done = (
        "reset" if action == "reset" else f"forced {override.state} for {write_duration(duration)}"
    )
    print(f"{name} is {done}, in {count} process{'es' * (count != 1)}")
    if action == "open" and circuit and circuit.shadow:
        print("It is in shadow mode, so it rejects nothing. Set shadow = false.", file=sys.stderr)
    if service.unanswered:
        print(unanswered(service), "It applies there once the process wakes.", file=sys.stderr)


def _who() -> str:
    with suppress(KeyError, OSError):  # A container's user often has no name.
        return f"{getpass.getuser()}@{socket.gethostname()}"
    return socket.gethostname()
