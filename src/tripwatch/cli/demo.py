"""`tripwatch demo`."""

import argparse
import os
import signal
import sys
from pathlib import Path
from typing import Any

SHORTEST, LONGEST = 2, 600


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "demo",
        help="watch circuits trip on a real gRPC service",
        description="Start a gRPC service on loopback, break it, and watch three circuits respond.",
    )
    parser.add_argument(
        "--duration",
        type=_duration,
        default=20.0,
        metavar="SECONDS",
        help="how long one run takes (default: 20)",
    )
    parser.add_argument(
        "--loop",
        action="store_true",
        help="repeat until Ctrl-C, and export over OTLP if the OTEL_* variables say where",
    )
    parser.add_argument(
        "--prometheus-port", type=int, metavar="PORT", help="serve metrics on 127.0.0.1:PORT"
    )
    parser.add_argument("--svg", type=Path, metavar="FILE", help="save a picture of the ending")
    parser.set_defaults(run=run)


def _duration(text: str) -> float:
    try:
        if SHORTEST <= float(text) <= LONGEST:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not seconds from {SHORTEST} to {LONGEST}")


def run(arguments: argparse.Namespace) -> int:
    # A signal is only noted, and raises nothing, so that no thread or screen is left half started.
    interruptions: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: interruptions.append(received))
    if not arguments.loop:
        # A single run ignores the collector and the sampler that this shell is set up for.
        for name in [name for name in os.environ if name.startswith("OTEL_")]:
            del os.environ[name]

    from tripwatch.demo.play import play, start_recorder
    from tripwatch.demo.screens import picture

    try:
        recorder = start_recorder(arguments.prometheus_port)
        if arguments.svg:
            arguments.svg.open("a").close()  # A bad path is refused now, not after the run.
    except (ModuleNotFoundError, OSError, ValueError) as error:
        print(f"tripwatch demo: {error}", file=sys.stderr)
        return 1
    try:
        recording = play(recorder, arguments.duration, arguments.loop, lambda: bool(interruptions))
    except BrokenPipeError:  # As under `head`. Python would try stdout again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    if arguments.svg:
        arguments.svg.write_text(picture(recording), encoding="utf-8")
    return 0
