"""One outage, under tripwatch and under each peer."""

import random
from collections import Counter

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.protection.contenders import CONTENDERS
from benchmarks.protection.engine import decisions, harm_of
from benchmarks.protection.scenarios import Spell, down, requests

RATE, BEFORE, OUTAGE, AFTER = 20, 10, 43, 47
COLOURS = {
    "served": "#b7dfc0",
    "rejected while sick": "#d9d9d9",
    "harm: failed while sick": "#c0392b",
    "harm: rejected while well": "#f39c12",
}
SERVED, SPARED, FAILED, REFUSED = COLOURS


def _kind(request, sent):
    if request.sick:
        return FAILED if sent else SPARED
    return SERVED if sent else REFUSED


def draw(path, seed):
    spells = [Spell(BEFORE), down(OUTAGE), Spell(AFTER)]
    traffic = list(requests(spells, RATE, random.Random(seed)))
    seconds = range(BEFORE + OUTAGE + AFTER)
    figure = Figure(figsize=(9, 7.5), layout="constrained")
    panels = figure.subplots(len(CONTENDERS), sharex=True, sharey=True)
    for panel, (label, contender) in zip(panels, CONTENDERS.items(), strict=True):
        decided = list(decisions(contender, traffic, seed))
        calls = Counter((int(request.at), _kind(request, sent)) for request, sent in decided)
        floor = [0] * len(seconds)
        for kind in (FAILED, REFUSED, SPARED, SERVED):
            heights = [calls[second, kind] for second in seconds]
            panel.bar(seconds, heights, 1, floor, align="edge", color=COLOURS[kind])
            floor = [low + height for low, height in zip(floor, heights, strict=True)]
        harm = harm_of(decided)
        title = f"{label}: {harm.failed} failed + {harm.rejected} rejected"
        panel.set_title(title, loc="left", fontsize=10)
        panel.margins(x=0)
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"A {OUTAGE} s outage at {RATE} calls a second")
    figure.supylabel("calls a second", fontsize=10)
    panels[-1].set_xlabel("seconds")
    legend = [Patch(color=colour, label=kind) for kind, colour in COLOURS.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100, metadata={"Software": None})
