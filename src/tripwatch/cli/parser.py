"""Complaints about arguments that do not repeat a misplaced Redis URL, and so its password."""

import argparse
import re
from typing import NoReturn


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        hidden = hide_urls(message)
        super().error(hidden if hidden == message else f"{hidden}; give COMMAND --redis URL")


def hide_urls(text: str) -> str:
    return re.sub(r"(?i)\b(rediss?|unix)://\S+?(?='?(?:\s|$))", r"\1://...", text)
