"""How a command complains. A misplaced Redis URL is not repeated, as it may hold a password."""

import argparse
import re
import sys
from typing import NoReturn


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        hidden = hide_urls(message)
        super().error(hidden if hidden == message else f"{hidden}; give COMMAND --redis URL")


def fail(problem: str, status: int = 1) -> int:
    print(f"tripwatch: {problem}", file=sys.stderr)
    return status


def hide_urls(text: str) -> str:
    return re.sub(r"(?i)\b(rediss?|unix)://\S+?(?='?(?:\s|$))", r"\1://...", text)
