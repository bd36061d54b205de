"""How a command reports errors. A misplaced URL is not repeated, as it may hold a password."""

import argparse
import re
import sys
from typing import NoReturn


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        hidden = hide_urls(message)
        is_redis = re.search(r"(?i)\b(rediss?|unix)://\.\.\.", hidden)
        super().error(f"{hidden}; give COMMAND --redis URL" if is_redis else hidden)


def fail(problem: str, status: int = 1) -> int:
    print(f"tripwatch: {problem}", file=sys.stderr)
    return status


def hide_urls(text: str) -> str:
    return re.sub(r"(?i)\b(rediss?|unix|amqps?)://\S+?(?='?(?:\s|$))", r"\1://...", text)
