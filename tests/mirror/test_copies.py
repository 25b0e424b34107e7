"""Copying to a folder and fetching from it, in this process."""

import json
import os
import pickle
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import ConfigDict

from tests.support import events, install_plugin, thorough, toolkit
from toolkit import Recipe, Settings, UserError, open_run
from toolkit.plugins.registry import Registry
from toolkit.runs.checkpoints import write_manifest
from toolkit.runs.events import append_event
from toolkit.support.redaction import redact_values
from toolkit_mirror import store as stores
from toolkit_mirror.fetch import fetch
from toolkit_mirror.index import Index
from toolkit_mirror.settings import store_url
from toolkit_mirror.store import Store, StoreError
from toolkit_mirror.upload import Upload, check_start


@pytest.fixture(scope="module")
def completed(tmp_path_factory):
    """Checkpoints at steps 2, 4, 6 and 8, of which 4 is the best."""
    home = tmp_path_factory.mktemp("completed")
    install_plugin(home, "counter")
    (home / "data").write_text("words")
    flags = ["--max-steps", 8, "--save-steps", 2, "--eval-steps", 2, "--data", home / "data"]
    flags += ["--held-out", "5 5 4 4 1 1 3", "--output-dir", home / "run"]
    toolkit("recipe", "counter", *flags, env={"PYTHONPATH": str(home)})
    (home / "run/report.html").write_text("The report.")
    return home / "run"


@pytest.fixture
def run(completed, tmp_path):
    return Path(shutil.copytree(completed, tmp_path / "run"))


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "_FILE_PAUSES", (0, 0))
    return f"file://{tmp_path}/store"


def copy(run, url, keep=0):
    return Upload(Store(url), run, keep).run()


def fetched(url, name="new", say=print):
    return fetch(url, Path(name).absolute(), say)


def steps(folder):
    return sorted(int(path.name[5:]) for path in Path(folder).glob("checkpoints/step-*"))


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def go_back(run, to, write):
    """What a resume from an earlier step leaves, once it has saved the step `write`."""
    for path in [run / "final", *(run / f"checkpoints/step-{s:06}" for s in steps(run) if s > to)]:
        shutil.rmtree(path)
    append_event(run, "start", step=to)
    (saved := run / f"checkpoints/step-{write:06}").mkdir()
    (saved / "other.json").write_text("[]")
    write_manifest(saved, write, dict.fromkeys(("recipe", "settings", "data_fingerprint")))
    append_event(run, "checkpoint", step=write, path=str(saved.relative_to(run)))


class Failing(Store):
    """Records what it uploads, and fails from the upload number `limit` on."""

    def __init__(self, url, limit=sys.maxsize):
        super().__init__(url)
        self.limit, self.uploaded = limit, []

    def upload(self, source, name):
        if len(self.uploaded) >= self.limit:
            raise StoreError("Down.")
        self.uploaded.append(name)
        return super().upload(source, name)


def test_the_manifest_follows_the_files_and_final_comes_last(run, url):
    Upload(store := Failing(url), run, 0).run()
    order = [name for name in store.uploaded if "mirror.json" not in name]
    for step in (2, 4, 6, 8):
        at = order.index(f"checkpoints/step-00000{step}/checkpoint.json")
        assert order[at - 1] == f"checkpoints/step-00000{step}/weight.json"
    assert order[-1] == "final/weight.json"
    Upload(store := Failing(url), run, 0).run()
    assert [name for name in store.uploaded if not name.endswith(".partial")] == []


def test_final_waits_for_the_checkpoints_that_were_saved_with_it_during_a_copy(run, url):
    store, late = Failing(url), ("checkpoints", "final")
    for name in (*late, "prepared"):
        (run / name).rename(name)

    def upload(source, name):
        for entry in late if name == ".run.json.partial" else ():
            Path(entry).rename(run / entry)
        return Failing.upload(store, source, name)

    store.upload = upload
    Upload(store, run, 0).run()
    assert (Index.read(store).parts, Index.read(store).ended) == ({}, None)
    copy(run, url)
    assert open_run(fetched(url)).status().state == "completed"


def test_a_fetch_takes_the_newest_and_the_best_and_follows_a_store_that_moved(run, url):
    copy(run, url)
    Path("store").rename("moved")
    new = fetched(moved := url.removesuffix("store") + "moved")
    assert steps(new) == [4, 8]
    assert (open_run(new).status().state, open_run(new).status().best_step) == ("completed", 4)
    for part in ("prepared", "final", "checkpoints/step-000008"):
        assert contents(new / part) == contents(run / part) != {}
    assert json.loads((new / "run.json").read_text())["settings"]["mirror_to"] == moved
    copy(new, moved)
    assert steps("moved") == [2, 4, 6, 8]


@pytest.mark.parametrize("limit", [8, 25, *thorough(6, 9, 10, 13, 23)])
def test_a_copy_that_breaks_off_is_never_complete_and_can_be_finished(run, url, limit):
    with pytest.raises(StoreError):
        Upload(Failing(url, limit), run, 0).run()
    said = []
    new = fetched(url, say=said.append)
    assert "damaged" not in str(said)
    assert open_run(new).status().state != "completed"
    copy(run, url)
    assert steps("store") == [2, 4, 6, 8]
    assert open_run(fetched(url, "again")).status().state == "completed"


def test_a_damaged_checkpoint_is_passed_over_and_later_replaced(run, url):
    copy(run, url)
    weight = Path("store/checkpoints/step-000008/weight.json")
    weight.write_text("9" * len(intact := weight.read_text()))
    Path("store/checkpoints/step-000006/weight.json").unlink()
    said = []
    new = fetched(url, say=said.append)
    assert steps(new) == [4]
    assert "weight.json does not match its checksum" in str(said)
    assert "weight.json is missing" in str(said)
    # A deterministic run writes the very same checkpoint again.
    shutil.copytree(run / "checkpoints/step-000008", new / "checkpoints/step-000008")
    copy(new, url)
    assert (steps("store"), weight.read_text()) == ([2, 4, 8], intact)


def test_a_file_that_the_store_lost_is_sent_again_but_a_bad_listing_costs_nothing(run, url):
    copy(run, url)
    Path("store/checkpoints/step-000006/weight.json").unlink()
    store = Failing(url)
    store.sizes = dict
    Upload(store, run, 0).run()
    assert {Path(name).parent.name for name in store.uploaded} == {"", "step-000006"}
    assert contents("store/checkpoints") == contents(run / "checkpoints")


def test_with_every_checkpoint_damaged_nothing_is_fetched(run, url):
    copy(run, url)
    for weight in Path("store").glob("checkpoints/*/weight.json"):
        weight.write_text("")
    with pytest.raises(UserError, match="Every checkpoint in"):
        fetched(url)
    assert not Path("new").exists()


def test_a_checkpoint_that_is_damaged_locally_is_reported_and_the_rest_copied(run, url):
    (run / "checkpoints/step-000008/weight.json").write_text("0")
    assert copy(run, url) == [8]
    assert steps("store") == [2, 4, 6]


def test_pruning_keeps_the_last_the_best_and_files_that_others_added(run, url):
    copy(run, url)
    Path("store/checkpoints/step-000002/notes.txt").write_text("Mine.")
    copy(run, url, keep=1)
    assert steps("store") == [2, 4, 8]
    assert contents("store/checkpoints/step-000002") == {"notes.txt": b"Mine."}


def test_what_is_deleted_locally_stays_in_the_store(run, url):
    copy(run, url)
    shutil.rmtree(run / "checkpoints")
    shutil.rmtree(run / "final")
    copy(run, url)
    assert steps(new := fetched(url)) == [4, 8]
    assert (new / "final/weight.json").exists()


def test_going_back_replaces_a_step_and_drops_the_later_ones(run, url):
    copy(run, url)
    go_back(run, to=2, write=6)
    copy(run, url)
    assert contents("store/checkpoints") == contents(run / "checkpoints")
    assert steps("store") == [2, 6]
    assert not Path("store/final").exists()


def test_a_start_is_refused_if_it_would_delete_the_only_copy_of_later_work(run, url):
    def starting_at(step):
        return check_start(store := Store(url), Index.read(store), run, step)

    copy(run, url)
    assert starting_at(8) == []
    (warning,) = starting_at(4)
    assert "deletes from" in warning.message
    for harm in (lambda path: (path / "weight.json").write_text("0"), shutil.rmtree):
        harm(run / "checkpoints/step-000008")
        with pytest.raises(UserError, match="checkpoint of step 8, and a start from step 6 would"):
            starting_at(6)
    go_back(run, to=2, write=4)  # The choice has been made, though the store has yet to hear.
    assert starting_at(4) == []


def test_a_fresh_start_does_not_replace_the_only_copy_of_final(run, url):
    shutil.rmtree(run / "checkpoints")
    copy(run, url)
    shutil.rmtree(run / "final")
    with pytest.raises(UserError, match="holds final/, and a start from the beginning"):
        check_start(store := Store(url), Index.read(store), run, None)


def test_the_store_s_best_stays_until_a_better_one_has_arrived(run, url):
    copy(run, url)
    append_event(run, "eval", step=10, loss=0.5)
    shutil.copytree(run / "checkpoints/step-000008", tenth := run / "checkpoints/step-000010")
    (tenth / "weight.json").write_text("Damaged, so it never arrives.")
    assert copy(run, url, keep=1) == [10]
    assert steps("store") == steps(fetched(url)) == [4, 8]


def test_a_best_that_is_deleted_locally_is_still_kept_and_fetched(run, url):
    copy(run, url)
    shutil.rmtree(run / "checkpoints/step-000004")
    copy(run, url, keep=1)
    assert 4 in steps(fetched(url))


@pytest.mark.parametrize("harm", [('"weight.json"', '"weight.jsun"'), ('"weight', '"../weight')])
def test_a_manifest_that_is_damaged_locally_does_not_cost_the_store_s_copy(run, url, harm):
    copy(run, url)
    before, manifest = (
        contents("store/checkpoints"),
        run / "checkpoints/step-000008/checkpoint.json",
    )
    manifest.write_text(manifest.read_text().replace(*harm))
    assert copy(run, url) == [8]
    assert contents("store/checkpoints") == before


def test_final_stays_whole_in_the_store_when_files_are_added_or_deleted_locally(run, url):
    copy(run, url)
    (run / "final/notes").write_text("Mine.")
    with pytest.raises(StoreError):
        Upload(Failing(url, 1), run, 0).run()
    assert (fetched(url) / "final/weight.json").exists()
    copy(run, url)
    (run / "final/weight.json").unlink()
    copy(run, url)
    assert contents("store/final").keys() == {"notes", "weight.json"}


def test_one_bad_read_does_not_condemn_a_checkpoint(run, url, monkeypatch):
    copy(run, url)
    blocks, bad = Store._blocks, {"checkpoints/step-000008/weight.json": [b"?"]}
    monkeypatch.setattr(Store, "_blocks", lambda it, name: bad.pop(name, 0) or blocks(it, name))
    assert (steps(fetched(url)), bad) == ([4, 8], {})


@pytest.mark.parametrize("change", ["emptied", "taken over"])
def test_a_store_that_changes_during_an_upload_gets_nothing_more(run, url, change):
    store = Failing(url)

    def upload(source, name):
        sent = Failing.upload(store, source, name)
        if name == "checkpoints/step-000008/weight.json":
            shutil.rmtree("store") if change == "emptied" else copy(fetched(url), url)
        return sent

    store.upload = upload
    with pytest.raises(UserError, match=r"was emptied|another copy of this run"):
        Upload(store, run, 0).run()
    assert store.uploaded[-1] == "checkpoints/step-000008/weight.json"


def test_a_mounted_store_is_flushed_to_its_disk(run, url, monkeypatch):
    flushed = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    copy(run, url)
    assert {path.stat().st_ino for path in Path("store").rglob("*")} <= flushed


class Lenient(Settings):
    model_config = ConfigDict(allow_inf_nan=True)

    limit: float = 1


def test_the_add_on_leaves_a_recipe_s_settings_their_name_their_config_and_their_pickle():
    recipe = replace(Registry.discover().recipes[0], lineage=(Recipe("own", "", Lenient),))
    settings = recipe.settings(limit="inf")
    assert (type(settings).__name__, settings.mirror_to) == ("Lenient", None)
    assert Lenient(**settings.model_dump()).limit == settings.limit
    copied = pickle.loads(pickle.dumps(settings))
    assert isinstance(copied, Lenient)
    assert copied.model_dump() == Lenient(limit="inf").model_dump()


def test_another_run_and_a_stale_copy_cannot_write_to_the_store(run, completed, url):
    copy(run, url)
    copy(fetched(url), url)
    before = contents("store")
    with pytest.raises(UserError, match=r"holds another run, from .*new, with .* up to step 8"):
        copy(Path(shutil.copytree(completed, "other")).absolute(), url)
    with pytest.raises(UserError, match="written by another copy of this run"):
        copy(run, url)
    assert contents("store") == before


def test_a_store_with_foreign_files_or_inside_the_run_is_refused(run, url):
    Path("store/final").mkdir(parents=True)
    with pytest.raises(UserError, match="holds final, which the toolkit did not put there"):
        copy(run, url)
    with pytest.raises(UserError, match="overlap"):
        copy(run, f"file://{run}/copy")


def test_a_fetch_overwrites_nothing(run, completed, url):
    copy(run, url)
    assert fetch(url, None, print) == run  # It is up to date, and is used as it is.
    copy(fetched(url), url)
    shutil.copytree(completed, "other")
    Path("mine").mkdir()
    Path("mine/notes").touch()
    for name, why in {"other": "another run", "mine": "other files", "run": "older copy"}.items():
        before = contents(name)
        with pytest.raises(UserError, match=why):
            fetched(url, name)
        assert contents(name) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parts": {"final": {"../../escaped": [1, ""]}}}, "is damaged"),
        ({"parts": {"final": {"/escaped": [1, ""]}}}, "is damaged"),
        ({"parts": {"../escaped": {"a": [1, ""]}}}, "is damaged"),
        ({"trackers": ["trackers/../../escaped"]}, "is damaged"),
        ({"format_version": 2}, "has format version 2"),
    ],
)
def test_an_index_that_is_unsafe_or_too_new_is_refused(run, url, change, message):
    Path("store").mkdir()
    stored = {"format_version": 1, "folder": str(run), **change}
    Path("store/mirror.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match=message):
        fetched(url)
    assert not Path("new").exists()


def test_a_mirror_of_format_1_is_fetched():
    new = fetched(f"file://{Path(__file__).parent}/stored/v1")
    assert steps(new) == [2]
    assert events(new)[-1]["status"] == "stopped"


@pytest.mark.parametrize(
    "typed", ["s3://key:hunter/2@b/a", "sftp://me:hunter2@host/a", "az://b/a?sig=hunter2"]
)
def test_credentials_in_a_url_are_refused_and_masked(typed):
    with pytest.raises(ValueError, match="Export the store's credentials"):
        store_url(typed)
    assert "hunter" not in redact_values(typed)


@pytest.mark.parametrize("typed", ["", "bucket/a", "s3:/b/a", "s3://", "file://a", "memory://a"])
def test_what_is_not_the_url_of_a_lasting_store_is_refused(typed):
    with pytest.raises(ValueError, match=r"must|vanish"):
        store_url(typed)


def test_a_missing_package_and_an_unknown_protocol_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(UserError, match="needs gcsfs") as refused:
        Store("gs://bucket/a")
    assert refused.value.findings[0].fix == "pip install gcsfs"
    with pytest.raises(UserError, match="the protocol s4, which fsspec does not know"):
        Store("s4://bucket/a")
