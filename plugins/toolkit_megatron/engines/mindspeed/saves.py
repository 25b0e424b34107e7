"""The folder that MindSpeed saves in: which saves are whole, and which may be deleted."""

import re
import shutil
import uuid
import zipfile
from contextlib import suppress
from pathlib import Path

from toolkit import MegatronWatcher, Run, RunFolder, UserError
from toolkit.data import user_path
from toolkit_megatron.engines.mindspeed.workers import rank_log
from toolkit_megatron.settings import PretrainSettings
from toolkit_megatron.weights.megatron import TRACKER, Iteration, folder_name

# Rebuilt at each launch: MindSpeed would reuse an index of changed data, or a half-written one.
INDEX_FOLDER = "data-index"
_OURS = ".toolkit"
_ITERATION = re.compile(r"iter_[0-9]+")


def save_folder(run: Run[PretrainSettings]) -> Path:
    return run.folder / "mindspeed"


def new_partial(parent: Path, name: str) -> Path:
    """A new hidden folder in which to write what is then published as `name`."""
    partial = parent / f".{name}.{uuid.uuid4().hex[:8]}.partial"
    partial.mkdir(parents=True)
    return partial


def follow(run: Run[PretrainSettings]) -> MegatronWatcher:
    settings = run.settings
    layout = settings.tensor_model_parallel_size, settings.pipeline_model_parallel_size
    return MegatronWatcher(
        run,
        rank_log(run, settings.world_size - 1),
        save_folder(run),
        tokens=settings.global_batch_size * settings.seq_length,
        accept=lambda folder: _is_whole(Iteration(folder, 0, *layout)),
    )


def release(run: Run[PretrainSettings], step: int) -> None:
    """Delete a save that the run has adopted, or its hard links would outlast the pruning."""
    shutil.rmtree(save_folder(run) / folder_name(step), ignore_errors=True)


def must_be_kept(run: Run[PretrainSettings]) -> str | None:
    """The reason that MindSpeed's save folder must not be emptied, or None."""
    folder, load = save_folder(run), run.settings.load
    if _is_foreign(folder):
        return "this one is not the toolkit's"
    if load and not run.resume and user_path(load).resolve().is_relative_to(folder.resolve()):
        return "--load is in it"
    with suppress(UserError):  # A power cut may have come between the save and `adopt`.
        saved = Iteration.find(folder)
        adopted = [checkpoint.step for checkpoint in RunFolder(run.folder).checkpoints()]
        if _is_whole(saved) and saved.step not in adopted:
            return f"its {saved.folder.name} is not among the run's checkpoints"
    return None


def start_afresh(run: Run[PretrainSettings]) -> None:
    if _is_foreign(save_folder(run)):  # It has appeared since the plan was made.
        message = f"{save_folder(run)} is where MindSpeed saves, and this one is not the toolkit's."
        raise UserError(message, "Move it elsewhere.", code="save-folder")
    discard(run)
    save_folder(run).mkdir(exist_ok=True)
    (save_folder(run) / _OURS).touch()


def discard(run: Run[PretrainSettings]) -> None:
    """Call once MindSpeed has exited. A later launch would overwrite the linked files in place."""
    folder = save_folder(run)
    if _is_foreign(folder):
        return
    for path in (folder / INDEX_FOLDER, *(path for _, path in _iterations(folder))):
        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        (folder / TRACKER).unlink(missing_ok=True)
        if [path.name for path in folder.iterdir()] == [_OURS]:  # Anything else is the user's.
            (folder / _OURS).unlink()
            folder.rmdir()


def _is_foreign(folder: Path) -> bool:
    return folder.is_symlink() or (folder.exists() and not (folder / _OURS).exists())


def _iterations(folder: Path) -> list[tuple[int, Path]]:
    paths = (path for path in folder.glob("iter_*") if _ITERATION.fullmatch(path.name))
    return sorted((int(path.name.removeprefix("iter_")), path) for path in paths)


def _is_whole(saved: Iteration) -> bool:
    """A zip's directory is written last, so a valid zip is a finished file."""
    files = [saved.file(r, stage) for r in range(saved.tensor) for stage in range(saved.pipeline)]
    return all(map(zipfile.is_zipfile, [*files, *saved.folder.glob("mp_rank_*/distrib_optim.pt")]))
