"""What the dashboard shows when it is drawn: its text, rows, order and links.

A browser is slow, so this file is not among those that pytest finds. Name it to run it.
Set DASHBOARD_PICTURES to a folder to keep the picture of each screen.
"""

import contextlib
import itertools
import os
import re
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from pytest import approx

from tests.grafana import drawing, scenarios
from tests.grafana.board import TABLE

pytestmark = pytest.mark.timeout(300)

CONDITIONS = ("Open", "Throttled", "Forced", "Shadow")
FIGURES = (*CONDITIONS, "Rejected now", "Share rejected", "Trips in range", "Processes")
TALL = ("--height", 2100)
NO_DATA = "No data: no breaker is reporting"


class Screen:
    def __init__(self, shown):
        self.panels = shown["panels"]
        self.collapsed_rows = shown["collapsedRows"]
        self.marks = [each["title"] for each in shown["annotations"]]
        self.lanes = {lane["name"]: lane["states"] for lane in self.panels["State"]["lanes"]}
        self.links = self.panels[TABLE]["links"]

    def text(self, title):
        return self.panels[title]["text"]

    def counts(self):
        """The figures for the conditions that some circuit is in."""
        return {title: self.text(title) for title in CONDITIONS if self.text(title) != "0"}

    def rows(self, *headings, table=TABLE):
        return [tuple(row[each] for each in headings) for row in self.panels[table]["rows"]]

    def row(self, circuit):
        [row] = (row for row in self.panels[TABLE]["rows"] if row["Circuit"] == circuit)
        return row


def number(text):
    value = float(re.match(r"[\d.]+", text)[0])
    return value / 100 if text.endswith("%") else value


@pytest.fixture
def view(tmp_path, request):
    """Load a simulation, and return a function that draws it. No panel may fail or cut text off."""
    drawn = itertools.count(1)
    pictures = Path(os.environ.get("DASHBOARD_PICTURES", tmp_path)).resolve()

    def view(simulation):
        viewer = stack.enter_context(drawing.viewing(simulation, tmp_path))

        def draw(*options, **when):
            picture = pictures / f"{request.node.name}-{next(drawn)}.png"
            screen = Screen(viewer.draw("--picture", picture, *options, **when))
            for title, panel in screen.panels.items():
                assert (title, panel["error"], panel["cutOff"]) == (title, None, [])
            return screen

        return draw

    with contextlib.ExitStack() as stack:
        yield view


def test_a_healthy_service(view):
    screen = view(scenarios.healthy_service())()

    assert [title for title, panel in screen.panels.items() if panel["onScreen"]] == [
        *FIGURES,
        "Hung workers",
        TABLE,
        "State",
    ]
    assert [number(screen.text(title)) for title in FIGURES] == [0, 0, 0, 0, 0, 0, 0, 2]
    assert screen.rows("Condition", "Circuit", "Processes", "Rejected", "Share") == [
        ("Closed", name, "2", "0 req/s", "0%") for name in ("catalog", "payments", "unused")
    ]
    assert set(map(tuple, screen.lanes.values())) == {("Closed",)}
    assert not screen.marks


def test_no_data_does_not_look_like_health(view):
    screen = view(scenarios.simulation(15))()

    assert {screen.text(title) for title in FIGURES} == {"No data"}
    assert screen.text("Hung workers") == "n/a"
    assert screen.text(TABLE).endswith(NO_DATA)
    assert screen.text("State") == NO_DATA


def test_a_service_that_stopped_reporting_does_not_look_healthy(view):
    screen = view(scenarios.healthy_service())(at=15 * 60 + 200)

    assert {screen.text(title) for title in (*CONDITIONS, "Rejected now", "Processes")} == {
        "No data"
    }
    assert screen.text(TABLE).endswith(NO_DATA)


def test_prometheus_alone_gives_no_error_and_no_empty_graph(view):
    screen = view(scenarios.healthy_service())("--datasources", "prometheus", *TALL)

    graphs = list(screen.panels)[list(screen.panels).index("Where") + 1 :]
    assert len(graphs) == 5
    assert screen.text("Where").endswith("No process reports trouble")
    assert all(screen.panels[title]["legend"] for title in graphs)
    assert screen.collapsed_rows == [
        "Latency",
        "Shadow mode",
        "Fallbacks and queues",
        "Logs (needs Loki)",
        "Traces (needs Tempo)",
    ]


@pytest.mark.parametrize("interval", [15, 60])
def test_an_outage_over_background_errors(view, interval):
    simulation = scenarios.outage_over_background_errors(interval)
    draw = view(simulation)

    first = draw(at=601)
    assert first.counts() == {"Open": "1"}
    assert first.rows("Condition", "Circuit", "Cause", "Processes", "Out of", "First on") == [
        ("Open", "payments", "ConnectionError", "5", "5", first.row("payments")["First on"]),
        ("Closed", "catalog", "-", "5", "5", "-"),
    ]
    assert re.fullmatch(r"shop-\d", first.row("payments")["First on"])
    assert first.row("payments")["Since"] in ("03:09:53", "03:09:54")
    assert first.lanes == {"payments (shop)": ["Closed", "Open"], "catalog (shop)": ["Closed"]}
    assert first.marks == ["payments tripped"]

    second = draw(at=601 + interval)
    rate, share = simulation.rejections("payments", 595 + interval, 600 + interval)
    assert rate > 85
    assert number(second.row("payments")["Rejected"]) == approx(rate, rel=0.2)
    assert number(second.row("payments")["Share"]) == approx(share, rel=0.2)
    assert number(second.text("Rejected now")) == approx(rate, rel=0.2)
    assert number(second.text("Share rejected")) == approx(share / 2, rel=0.2)


def test_a_young_outage_shows_in_a_range_of_a_week(view):
    screen = view(scenarios.outage_over_background_errors(60))(span="7d")

    assert screen.rows("Condition", "Circuit", "For")[0] == ("Open", "payments", "7.2 mins")
    assert next(iter(screen.lanes)) == "payments (shop)"
    assert screen.lanes["payments (shop)"][-1] == "Open"


def test_a_hang(view):
    screen = view(scenarios.hang())(*TALL)

    assert screen.counts() == {"Open": "1"}
    assert screen.rows("Condition", "Circuit", "Cause")[0] == ("Open", "search", "unanswered")
    assert number(screen.text("Rejected now")) == approx(20, rel=0.2)
    assert screen.lanes["search (shop)"] == ["Closed", "Open"]
    assert next(iter(screen.panels["Active calls"]["legend"])) == "search (shop)"


def test_throttling(view):
    simulation = scenarios.throttling()
    screen = view(simulation)(*TALL)

    assert screen.counts() == {"Throttled": "1"}
    assert screen.rows("Condition", "Circuit", "Cause")[0] == (
        "Throttled",
        "geocoder",
        "QuotaExceeded",
    )
    rate, share = simulation.rejections("geocoder", 840, 900)
    assert number(screen.row("geocoder")["Rejected"]) == approx(rate, rel=0.2)
    assert number(screen.row("geocoder")["Share"]) == approx(share, rel=0.2)
    assert screen.lanes["geocoder (shop)"][-1] == "Throttled"
    assert next(iter(screen.panels["Share held back"]["legend"])) == "geocoder (shop)"


def test_forced_shadow_ramping_and_idle_circuits_are_told_apart(view):
    screen = view(scenarios.forced_and_shadow())("--expand", "--height", 4200)

    expected = [
        ("Forced open", "legacy", "forced", "03:05:10"),
        ("Ramping up", "ramping", "ConnectionError", "03:11:41"),
        ("Shadow: would be open", "trial", "ConnectionError", "03:08:21"),
        ("Forced closed", "pinned", "forced", "03:07:10"),
        ("Half-open, no calls", "nightly", "ConnectionError", "03:01:40"),
    ]
    assert screen.counts() == {"Forced": "2", "Shadow": "1"}
    assert screen.rows("Condition", "Circuit", "Cause", "Since") == expected
    assert (screen.row("legacy")["Share"], screen.row("trial")["Share"]) == ("100%", "0%")
    assert [(lane[-1], name) for name, lane in screen.lanes.items()] == [
        (condition, f"{name} (shop)") for condition, name, *_ in expected
    ]
    assert len(set(screen.panels["State"]["legend"].values())) == 7
    assert sorted(screen.marks) == ["nightly tripped", "ramping tripped"]
    assert list(screen.panels["Shadow rejections"]["legend"]) == ["trial (shop)"]
    [span] = screen.panels["Traces of trips"]["rows"]
    assert list(span) == ["Time", "Circuit", "Reason", "Mode", "Service", "Span"]


def test_odd_names_show_as_they_are_and_their_links_work(view):
    draw = view(scenarios.odd_names())
    screen = draw()

    names = [name for (name,) in screen.rows("Circuit")]
    assert sorted(names) == sorted(scenarios.ODD_NAMES)
    assert screen.lanes.keys() == {f"{name} (shop/web)" for name in names}
    links = [parse_qs(urlsplit(link).query) for link in screen.links]
    assert [link["var-breaker"] for link in links] == [[name] for name in names]
    assert {link["var-job"][0] for link in links} == {"$__all"}
    for name in scenarios.ODD_NAMES[2:5]:
        narrowed = draw(url=screen.links[names.index(name)])
        assert narrowed.rows("Condition", "Circuit") == [("Open", name)]


def test_long_names_are_not_cut_off(view):
    screen = view(scenarios.long_names())()

    assert screen.rows("Cause", "First on") == 2 * [
        ("ServiceUnavailableException", "checkout-service-7d9f8b6c5d-x2x4k-17")
    ]


def test_the_date_of_an_outage_that_began_yesterday_is_not_cut_off(view):
    screen = view(scenarios.since_yesterday())()

    assert "2026" in screen.row("db")["Since"]


def test_a_replaced_instance_is_no_longer_open(view):
    screen = view(scenarios.restarted())(at=300 + 200)

    assert screen.counts() == {}
    assert screen.rows("Condition", "Out of", "Rejected") == [("Closed", "1", "0 req/s")]
    assert screen.lanes["db (shop)"][-2:] == ["Open", "Closed"]


def test_the_workers_of_one_instance_are_counted_and_named(view):
    screen = view(scenarios.workers())(*TALL)

    assert screen.text("Processes") == "3"
    assert screen.rows("Condition", "Processes", "Out of") == [("Open", "1", "3")]
    assert screen.rows("Instance", "Worker", table="Where") == [("shop-1", "1")]


def test_a_hundred_breakers_on_twenty_instances(view):
    draw = view(scenarios.large_fleet())
    screen = draw()

    *everywhere, on_one = scenarios.FLEET_OPEN
    assert screen.counts() == {"Open": "9"}
    assert screen.rows("Condition", "Circuit", "Processes", "Out of") == [
        *(("Open", name, "20", "20") for name in reversed(everywhere)),
        ("Open", on_one, "1", "20"),
    ]
    assert screen.row(on_one)["First on"] == "shop-19"
    lines = [f"{name} (shop)" for name in scenarios.FLEET_OPEN]
    assert list(screen.lanes) == [*lines, f"{scenarios.FLEET_BLIPS[0]} (shop)"]
    for title in ("Pressure", "Failure share"):
        legend = screen.panels[title]["legend"]
        assert len(legend) == 10
        assert legend.keys() > set(lines)
    for name in lines:
        red, green, _ = map(int, re.findall(r"\d+", screen.panels["Pressure"]["legend"][name]))
        assert red > 2 * green

    narrowed = draw(*TALL, url=screen.links[-1])
    assert narrowed.rows("Circuit", "Instance", table="Where") == [(on_one, "shop-19")]
