"""Running the script."""

import time
from collections.abc import Callable
from contextlib import closing

from tripwatch.demo.recording import Recorder, Recording
from tripwatch.demo.screens import open_screen
from tripwatch.demo.script import USUAL_DURATION, act_at
from tripwatch.demo.service import Inventory
from tripwatch.demo.shop import CIRCUITS, shopping
from tripwatch.export.setup import setup_telemetry

FRAME = 0.1


def start_recorder(prometheus_port: int | None) -> Recorder:
    recorder = Recorder(list(CIRCUITS))
    setup_telemetry(
        "tripwatch-demo",
        prometheus_port=prometheus_port,
        span_processors=[recorder],
        metric_readers=[recorder.reader],
        log_processors=[recorder.on_log],
    )
    return recorder


def play(
    recorder: Recorder, duration: float, loop: bool, is_interrupted: Callable[[], bool]
) -> Recording:
    # A short run is sped up, so that it has as many calls and probes. A long one just has more.
    time_scale = min(1.0, duration / USUAL_DURATION)
    inventory, screen = Inventory(time_scale), open_screen()
    recording = recorder.start(duration)
    with inventory.serving() as address, shopping(address, time_scale), closing(screen):
        while not is_interrupted():
            if recording.elapsed >= duration:
                if not loop:
                    break
                recording = recorder.start(duration)
            recorder.collect()
            inventory.health = act_at(recording.elapsed / duration).health
            screen.show(recording)
            time.sleep(FRAME)
    screen.conclude(recording)
    return recording
