"""Draws the dashboard during an outage, for the manual: `python -m tests.grafana.picture FILE`."""

import logging
import sys
import tempfile
from pathlib import Path

from tests.grafana import drawing, scenarios

if __name__ == "__main__":
    [picture] = sys.argv[1:]
    logging.disable()
    with (
        tempfile.TemporaryDirectory() as folder,
        drawing.viewing(scenarios.bad_night(), Path(folder)) as viewer,
    ):
        viewer.draw("--picture", Path(picture).resolve())
