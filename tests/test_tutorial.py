"""The tutorial, step by step, with other ports."""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from urllib.request import urlopen

from tests.support import eventually, free_port
from tests.test_docs import ROOT

PAGE = (ROOT / "docs/tutorial.md").read_text()


def test_each_step_does_what_the_page_says(tmp_path):
    server_port, metrics_port = free_port(), free_port()
    page = PAGE.replace("8000", str(server_port)).replace("9464", str(metrics_port))
    program, fallback = re.findall(r"(?s)```python\n(.*?)```", page)
    status, force, reset = re.findall(r"(?m)^\$ (tripwatch .*)", page)
    serve = shlex.split(re.search(r"(?m)^python (-m http.server.*)", page)[1])

    @contextmanager
    def running(*arguments):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        with subprocess.Popen([sys.executable, *arguments], cwd=tmp_path, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def command(line):
        return subprocess.check_output([sys.executable, "-m", *shlex.split(line)], text=True)

    def shows(process, words):
        return next(line for line in process.stdout if words in line)

    (tmp_path / "shop.py").write_text(program)
    with running("shop.py") as shop:
        with running(*serve):
            shows(shop, "the server said 200")
        assert "calls failed, last: URLError); next probe in" in shows(shop, "rejected: ")
        assert re.search(r"prices +(half-)?open .* last: URLError", command(status))
        with urlopen(f"http://127.0.0.1:{metrics_port}/metrics") as metrics:
            assert re.search(r'calls_total.*outcome="rejected".*} [1-9]', metrics.read().decode())
        with running(*serve):
            eventually(lambda: re.search(r"prices +closed", command(status)))
            assert command(force) in page
            shows(shop, "forced open: maintenance")
            command(reset)
            shows(shop, "the server said 200")

    (tmp_path / "shop.py").write_text(program.replace("@prices\n", fallback))
    with ExitStack() as stack:
        with running(*serve):
            shop = stack.enter_context(running("shop.py"))
            shows(shop, "the server said 200")
        shows(shop, "failed: ")
        shows(shop, "the server said 200")
