"""One run fails at step 5 and is resumed from step 3. Each tracker's store is then read back."""

import json
import os
import struct
from pathlib import Path

import pytest

from tests.support import install_plugin, series, toolkit

pytestmark = pytest.mark.slow

KEY = "0123456789abcdef" * 2 + "01234567"
TYPED = "typed-in-a-flag-too"
WITNESS = """
    import sys

    @hookimpl
    def on_metrics():
        assert "torch" not in sys.modules
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("tracked")
    install_plugin(home / "site", "counter")
    install_plugin(home / "site", "witness", WITNESS)
    path = os.pathsep.join(filter(None, [str(home / "site"), os.environ.get("PYTHONPATH")]))
    env = {"PYTHONPATH": path, "WANDB_API_KEY": KEY, "MY_TOKEN": TYPED}
    command = ["recipe", "counter", "--save-steps", 3, "--report-to", "tensorboard,mlflow"]
    command += ["--report-to", "wandb", "--note", TYPED]
    first = toolkit(*command, "--output-dir", home / "old", "--raise-at", 5, expect=1, env=env)
    folder = (home / "old").rename(home / "run")
    # Another batch size, so that the replayed step has another loss.
    again = ["--resume-from-checkpoint", "latest", "--global-batch-size", 4, "--json"]
    second = toolkit(*command, "--output-dir", folder, *again, "--resume-with-changes", env=env)
    assert "Plugin" not in first.output + second.output
    assert [json.loads(line) for line in second.stdout.splitlines()]
    assert series(folder, "loss") == {1: 3.5, 2: 11.5, 3: 19.5, 4: 13.5, 5: 17.5, 6: 21.5}
    return folder


def check_tensorboard(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    store = EventAccumulator(str(run / "trackers/tensorboard")).Reload()

    def read(tag):
        return [(scalar.step, scalar.value) for scalar in store.Scalars(tag)]

    assert read("train/loss") == list(series(run, "loss").items())
    assert read("train/weight") == list(series(run, "weight").items())
    assert dict(read("train/lr")) == pytest.approx(series(run, "lr"))
    assert read("eval/loss") == [(0, 5), (6, 5)]
    assert b'"global_batch_size": 4' in store.Tensors("settings")[-1].tensor_proto.string_val[0]


def check_mlflow(run):
    from mlflow import MlflowClient

    client = MlflowClient()
    (tracked,) = client.search_runs([client.get_experiment_by_name("counter").experiment_id])

    def read(key):
        history = client.get_metric_history(tracked.info.run_id, key)
        return {point.step: point.value for point in sorted(history, key=lambda p: p.timestamp)}

    for field in ("loss", "lr", "grad_norm", "weight"):
        assert read(f"train/{field}") == series(run, field)
    assert read("eval/loss") == {0: 5, 6: 5}
    assert tracked.info.status == "FINISHED"
    assert tracked.data.params["global_batch_size"] == "8"
    assert tracked.data.params["mirror_to"] == "None"  # So that a later one shows as a change.
    assert tracked.data.tags["resumed.global_batch_size"] == "4"


def check_wandb(run):
    launches = [list(wandb_records(path)) for path in sorted(run.glob("trackers/**/*.wandb"))]
    ids = [{r.run.run_id for r in records if r.HasField("run")} for records in launches]
    assert len(ids[0]) == 1
    assert ids == [ids[0]] * 2
    assert [[r.exit.exit_code for r in rs if r.HasField("exit")] for rs in launches] == [[1], [0]]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for records in launches
        for r in records
    ]
    for tag, kind in (("train/loss", "metrics"), ("eval/loss", "eval")):
        assert {row["step"]: row[tag] for row in rows if tag in row} == series(run, "loss", kind)


def wandb_records(path):
    """What `wandb sync` would upload: protocol buffers in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = Path(path).read_bytes(), 7, b""
    while at < len(data):
        if (left := -at % 2**15) < 7:  # A header never spans two blocks.
            at += left
        _, size, part = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if part in (1, 4):  # The only part, or the last.
            yield Record.FromString(whole)
            whole = b""


# One test, since each xdist worker that took a part of it would train again.
def test_every_tracker_has_the_resumed_run_as_one_with_its_logged_values(run):
    check_tensorboard(run)
    check_mlflow(run)
    check_wandb(run)
    assert not [p for p in run.rglob("*") if p.is_file() and KEY.encode() in p.read_bytes()]
    sent = (path for path in (run / "trackers").rglob("*") if path.is_file())
    assert not [path for path in sent if TYPED.encode() in path.read_bytes()]
