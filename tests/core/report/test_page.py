import fcntl
import json
import math
import tracemalloc
from pathlib import Path

import pytest

from tests.core.report.folders import Page, report_of, run_folder, steps
from tests.support import ROOT, series, toolkit
from toolkit.cli.report import report
from toolkit.report.history import History
from toolkit.support.findings import UserError

START = ("start", 0, {})
STORED = sorted((ROOT / "tests/stored").glob("*/run"))


@pytest.mark.slow
def test_each_launch_ends_with_a_report_of_the_whole_run(plugin):
    plugin("counter")
    command = ["recipe", "counter", "--output-dir", "run", "--save-steps", 2]
    toolkit(*command, "--raise-at", 4, "--note", "<b>bold</b>", expect=1)
    failed = Page("run/report.html")
    assert failed.summary()["Status"] == "failed"
    assert "the counter broke: <b>bold</b>" in failed.text

    toolkit(*command, "--resume-from-checkpoint", "latest", "--resume-with-changes")
    page = Page("run/report.html")
    assert (page.summary()["Status"], page.summary()["Step"]) == ("completed", "6 of 6")
    assert page.lines("loss") == {"train": series("run", "loss"), "held-out": {0: 5, 6: 5}}
    assert page.lines("weight")["train"] == series("run", "weight")
    assert page.plots["runs"][0]["checkpoints"] == [2, 4, 6]
    assert page.plots["runs"][0]["restarts"] == [2]


@pytest.mark.slow
def test_a_report_that_cannot_be_written_does_not_fail_the_run(plugin):
    plugin("counter")
    full_disk = """
        @hookimpl
        def on_checkpoint():
            import resource
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
    """
    plugin("full", full_disk)
    assert "report.html: File too large" in toolkit("recipe", "counter", "--output-dir", "a").output
    assert not list(Path("a").glob("*report*"))


def test_the_stored_runs_of_every_engine_are_overlaid():
    page = report_of(*STORED)
    assert [run["name"] for run in page.plots["runs"]] == [f"{f.parent.name}/run" for f in STORED]
    for number, folder in enumerate(STORED):
        assert page.lines("loss", number)["train"] == pytest.approx(series(folder, "loss"))
    engines = [json.loads((f / "run.json").read_text())["settings"]["engine"] for f in STORED]
    assert ["--engine", *engines] in page.rows["differences"]


def test_only_the_settings_that_differ_are_set_apart():
    a = run_folder("a", [], seed=1, learning_rate=0.1, output_dir="a")
    b = run_folder("b", [], seed=1, learning_rate=0.2, output_dir="b", rank=8)
    page = report_of(a, b)
    assert page.rows["differences"][1:] == [
        ["--learning-rate", "0.1", "0.2"],
        ["--rank", "\N{EN DASH}", "8"],
    ]
    assert ["--seed", "1", "1"] in page.rows["settings"]
    assert page.summary()["Status"] == "dead"


def test_a_replayed_step_shows_its_later_line_and_an_abandoned_one_none():
    first = [START, *steps([9, 8, 7, 6]), ("checkpoint", 2, {}), ("checkpoint", 4, {})]
    page = report_of(run_folder("run", [*first, ("start", 2, {}), *steps([3], first=3)]))
    assert page.lines("loss") == {"train": {1: 9, 2: 8, 3: 3}}
    assert page.plots["runs"][0]["checkpoints"] == [2]
    assert [row[1:4] for row in page.rows["launches"][1:]] == [
        ["0 to 4", "0:06", "dead"],
        ["2 to 3", "0:01", "dead"],
    ]


def test_a_live_run_is_shown_up_to_its_last_whole_line():
    folder = run_folder("run", [START, *steps([2, 1]), ("checkpoint", 1, {})])
    with (folder / "events.jsonl").open("a") as events:
        events.write('{"event": "metrics", "step": 3, "lo')
    before = (folder / "events.jsonl").read_bytes()
    (folder / ".control/node-0").mkdir(parents=True)
    with (folder / ".control/node-0/driver.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        summary = report_of(folder).summary()
    assert (summary["Status"], summary["Step"]) == ("running", "2")
    assert (folder / "events.jsonl").read_bytes() == before


def test_a_launch_that_failed_before_its_first_step_has_its_own_row():
    stopped = [START, *steps([2]), ("finish", 1, {"status": "stopped", "reason": "SIGINT"})]
    failed = ("finish", 1, {"status": "failed", "reason": "No memory."})
    page = report_of(run_folder("run", [*stopped, failed]))
    rows = [row[3:] for row in page.rows["launches"][1:]]
    assert rows == [["stopped", "SIGINT"], ["failed", "No memory."]]


def test_values_that_are_no_numbers_are_left_out_and_a_lost_loss_is_told():
    odd = {"peak_memory_bytes": None, "sample": "text", "flag": True, "huge": 10**400}
    events = [START, *steps([2, None, math.nan, 1], **odd), ("metrics", "x", {}), ([], 1, {})]
    page = report_of(run_folder("run", events))
    assert [chart["field"] for chart in page.plots["charts"]] == ["loss"]
    assert page.lines("loss") == {"train": {1: 2, 4: 1}}
    assert "not finite at 2 steps, first at 2" in page.text


def test_a_long_run_is_thinned_and_keeps_its_spikes():
    losses = [2 + step % 2 for step in range(100_000)]
    losses[31_416], losses[77_777] = 50, 0
    lines = report_of(run_folder("run", [START, *steps(losses)])).lines("loss")
    assert len(lines["raw"]) <= 2000
    assert {1, 31_417, 77_778, 100_000} <= lines["raw"].keys()
    assert all(losses[step - 1] == loss for step, loss in lines["raw"].items())
    assert list(lines["trend"].values()) == pytest.approx([2.5] * 150, abs=0.1)


def test_a_step_takes_little_more_memory_than_its_numbers():
    fields = dict.fromkeys(("lr", "grad_norm", "tokens", "step_seconds"), 0.5)
    folder = run_folder("run", [START, *steps([2.5] * 5000, **fields)])
    tracemalloc.start()
    history = History.read(folder)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held / history.step < 200


def test_steps_that_come_twice_or_out_of_order_are_drawn_once_and_in_order():
    events = [START, *steps([None, 8], 3, lr=1), *steps([9]), *steps([7], 3)]
    page = report_of(run_folder("run", events))
    assert list(page.lines("loss")["train"].items()) == [(1, 9), (3, 7), (4, 8)]
    assert page.lines("lr") == {"train": {4: 1}}
    assert "not finite" not in page.text


def test_users_text_stays_text_and_secrets_stay_out(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_<secret>_1234")
    text = "</script><marquee>{{ 7 * 7 }}<!-- plotly.js -->"
    finding = ("finding", 1, {"severity": '"><marquee>', "message": text, "fix": ""})
    events = [START, *steps([1], **{text: 1}), finding]
    page = report_of(run_folder("<marquee>\udcff", events, note=text, url="x?hf_<secret>_1234"))
    assert "marquee" not in page.tags
    assert page.text.count(text) == 3  # The setting, the finding and the chart's title.
    assert page.lines(text) == {"train": {1: 1}}
    assert "x?<redacted>" in page.text


def test_the_command_writes_beside_one_run_and_here_for_several():
    a, _ = run_folder("a", []), run_folder("b", [])
    report(["a", str(a)])
    report(["a", "b"])
    report(["b"], "new/b.html")
    written = ("a/report.html", "report.html", "new/b.html")
    names = [[run["name"] for run in Page(path).plots["runs"]] for path in written]
    assert names == [["a"], ["a", "b"], ["b"]]


@pytest.mark.parametrize(
    ("runs", "output", "message"),
    [
        (["a", "missing"], None, "missing"),
        (["a"], "a/run.json", "is not a report"),
        (["a"], "a", "is not a report"),
        (["a"], None, "is not a report"),
        (["a"], "a/run.json/page.html", "Cannot write"),
        (["queued"], None, "has not started"),
        (["damaged"], None, "run.json is damaged"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_replaced(runs, output, message):
    (run_folder("a", []) / "report.html").write_text("A plugin's own page.")
    stored = {"format_version": 1, "recipe": "demo", "plugin": "demo", "settings": None}
    (run_folder("damaged", []) / "run.json").write_text(json.dumps(stored))
    Path("queued/.control").mkdir(parents=True)
    before = {path: path.read_bytes() for path in Path().rglob("?*.*")}
    with pytest.raises(UserError, match=message):
        report(runs, output)
    assert {path: path.read_bytes() for path in Path().rglob("?*.*")} == before


def test_each_source_s_held_out_loss_is_on_the_loss_chart_under_its_own_name(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "a-secret-in-a-name")
    sources = {"loss/a_b</script><b>": 1.0, "loss/x?a-secret-in-a-name": 3.0}
    page = report_of(run_folder("run", [START, ("eval", 0, {"loss": 2.0, **sources})]))
    (chart,) = page.plots["charts"]
    assert [(line.get("source"), line["y"]) for line in chart["lines"][:2]] == [
        (None, [2]),
        ("a_b</script><b>", [1]),
    ]
    assert chart["lines"][2]["y"] == [3]
    assert "a-secret-in-a-name" not in Path("page.html").read_text()
