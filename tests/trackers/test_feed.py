import json
from pathlib import Path

import pytest

from toolkit import Metrics, Outcome, Run, Settings, UserError
from toolkit_trackers import feed, plugin
from toolkit_trackers.tracker import Tracker

STOPPED = Outcome("stopped", 3, "SIGINT")


class Server:
    def __init__(self):
        self.down, self.calls, self.runs = False, 0, {}

    def tracker(server):
        class Client(Tracker):
            def libraries(self):
                return []

            def open(self, run_id):
                self.id = run_id or f"run-{len(server.runs)}"
                self.send([])
                return self.id

            def send(self, points):
                server.calls += 1
                if server.down:
                    raise ConnectionError("http://me:hunter2@localhost/api is down")
                server.runs.setdefault(self.id, []).extend(point.step for point in points)

            def close(self, outcome):
                pass

        return Client


@pytest.fixture
def servers(monkeypatch):
    servers = {"a": Server(), "b": Server()}
    monkeypatch.setattr(plugin, "_TRACKERS", {n: s.tracker() for n, s in servers.items()})
    monkeypatch.setattr(plugin, "_feeds", {})
    monkeypatch.setattr(feed, "_BATCH_SECONDS", 3600)
    monkeypatch.setattr(feed, "_RETRY_SECONDS", 3600)
    return servers.values()


@pytest.fixture
def run():
    Path("events.jsonl").write_text('{"event": "start", "time": 1}\n')
    return Run("demo", Settings(output_dir=".", report_to=("a,b",)))


def log(run, *steps):
    for step in steps:
        plugin.on_metrics(run, Metrics(step=step, loss=1.0))


def test_steps_are_batched_but_never_past_a_checkpoint(servers, run):
    server, _ = servers
    log(run, 1, 2, 3)
    assert server.runs == {"run-0": [1]}
    plugin.on_checkpoint(run)
    assert server.runs == {"run-0": [1, 2, 3]}


def test_an_outage_is_told_once_spares_the_others_and_is_made_good_by_the_resume(servers, run):
    broken, sound = servers
    log(run, 1)
    broken.down = True
    log(run, 2)
    with pytest.raises(UserError, match=r"^a failed: ConnectionError: http://localhost/api"):
        plugin.on_checkpoint(run)
    calls = broken.calls
    log(run, 3)
    plugin.on_checkpoint(run)
    assert broken.calls == calls
    assert sound.runs == {"run-0": [1, 2, 3]}

    plugin._feeds.clear()  # The driver is killed, after the toolkit has counted these as delivered.
    broken.down = False
    log(run, 4)
    assert broken.runs == sound.runs == {"run-0": [1, 2, 3, 4]}


def test_a_restart_continues_the_run_and_a_fresh_start_in_its_folder_does_not(servers, run):
    server, _ = servers
    for step in (1, 2):
        log(run, step)
        plugin.on_finish(run, STOPPED)
    Path("events.jsonl").write_text('{"event": "start", "time": 2}\n')
    log(run, 1)
    assert server.runs == {"run-0": [1, 2], "run-1": [1]}


def test_the_first_format_of_the_state_opens_and_a_later_one_is_left_alone(servers, run):
    state = {
        "format_version": 1,
        "first_event": '{"event": "start", "time": 1}',
        "run_id": "old",
        "unsent": [{"split": "train", "step": 7, "time": 2.5, "values": {"loss": 1.0}}],
    }
    Path("trackers").mkdir()
    Path("trackers/a.json").write_text(json.dumps(state))
    Path("trackers/b.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="format version 2"):
        log(run, 8)
    assert [server.runs for server in servers] == [{"old": [7, 8]}, {}]
    assert Path("trackers/b.json").read_text() == '{"format_version": 2}'
