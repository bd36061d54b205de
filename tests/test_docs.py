"""Every Python example runs. The blocks of one page are one script."""

import os
import re
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.rabbitmq import RabbitMQ
from tests.redis_server import RedisServer
from tests.support import run_python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


# These need servers, so tests/http/test_sdks.py and tests/test_tutorial.py run them.
RUN_ELSEWHERE = ("sdks.md", "tutorial.md")
SCRIPTS = [page for page in PAGES if examples(page) and page.name not in RUN_ELSEWHERE]


@pytest.mark.parametrize("page", SCRIPTS, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    code = examples(page)
    environment = {key: value for key, value in os.environ.items() if not key.startswith("OTEL_")}
    with ExitStack() as servers:
        if "REDIS_URL" in code:
            environment["REDIS_URL"] = servers.enter_context(RedisServer()).url
        if "RABBITMQ_URL" in code:
            environment["RABBITMQ_URL"] = servers.enter_context(RabbitMQ(tmp_path / "broker")).url
        run_python(code, cwd=tmp_path, env=environment)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
