"""Options for those members of a group whose names match a pattern."""

import fnmatch
import re
from collections.abc import Mapping
from typing import Any


class Patterns:
    """In a pattern `*` stands for any text. Where several match, the most exact one wins."""

    def __init__(self, options: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        self.options = dict(options or {})
        in_order = sorted(self.options, key=lambda p: ("*" not in p, len(p) - p.count("*")))
        self._matchers = [(_compile(pattern), self.options[pattern]) for pattern in in_order]

    def options_for(self, name: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for matcher, options in self._matchers:
            if matcher.match(name):
                found.update(options)
        return found


def _compile(pattern: str) -> re.Pattern[str]:
    # Brackets stay literal, since they enclose an IPv6 address.
    return re.compile(fnmatch.translate(re.sub(r"[\[?]", r"[\g<0>]", pattern)), re.IGNORECASE)
