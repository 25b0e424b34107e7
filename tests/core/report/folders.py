"""Run folders written by hand, and what a report says about them."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path

from toolkit.report.page import write_report


def run_folder(name, events, **settings):
    """`events` are (kind, step, fields), a second apart."""
    folder = Path(name).absolute()
    folder.mkdir(parents=True)
    stored = {"format_version": 1, "recipe": "demo", "plugin": "demo", "settings": settings}
    (folder / "run.json").write_text(json.dumps(stored))
    lines = (
        json.dumps({"event": kind, "time": 1e9 + at, "step": step, **fields}) + "\n"
        for at, (kind, step, fields) in enumerate(events)
    )
    (folder / "events.jsonl").write_text("".join(lines))
    return folder


def steps(losses, first=1, **fields):
    return [("metrics", step, {"loss": loss, **fields}) for step, loss in enumerate(losses, first)]


def report_of(*folders):
    write_report(folders, Path("page.html"))
    return Page("page.html")


class Page(HTMLParser):
    """`rows` has the cells of each table row, by the id of what it is in."""

    def __init__(self, path):
        super().__init__()
        self.rows, self.tags, self.text, self._cells, self._id = {}, set(), "", None, None
        source = Path(path).read_text()
        self.plots = json.loads(re.search(r'id="plots">(.*?)</script>', source)[1])
        self.feed(source[: source.index('<script type="application/json"')])

    def lines(self, field, run=0):
        (chart,) = (chart for chart in self.plots["charts"] if chart["field"] == field)
        mine = (line for line in chart["lines"] if line["run"] == run)
        return {line["kind"]: dict(zip(line["x"], line["y"], strict=True)) for line in mine}

    def summary(self, run=0):
        headings, *runs = self.rows["summary"]
        return dict(zip(headings, runs[run], strict=True))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self._id = dict(attrs).get("id", self._id)
        if tag == "tr":
            self.rows.setdefault(self._id, []).append([])
        elif tag in ("td", "th"):
            self._cells = self.rows[self._id][-1]
            self._cells.append("")

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self._cells[-1], self._cells = self._cells[-1].strip(), None

    def handle_data(self, data):
        self.text += data
        if self._cells:
            self._cells[-1] += data
