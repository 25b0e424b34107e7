"""The cache: where an entry goes, whether it is intact, and whether a file has changed."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from toolkit.support import files
from toolkit.support.files import default_cache, user_path

# Checkpoints store these digests, so the part size can never change.
_PART_BYTES = 1 << 24
_READERS = 16
_SEAL = "entry.digest"


def cache_entry(kind: str, identity: object, cache: str | Path | None = None) -> Path:
    """The cache path for data derived from `identity`, which is bytes or JSON values.

    `kind` names a folder, and should carry a format version. `cache` replaces `default_cache()`.
    """
    known = identity if isinstance(identity, bytes) else json.dumps(identity).encode()
    root = user_path(cache) if cache else default_cache()
    return root.absolute() / kind / hashlib.sha256(known).hexdigest()[:32]


def file_identity(path: Path) -> tuple[str, int, int, int]:
    """For `cache_entry`: a file's real path, its size, its mtime and its ctime."""
    status = path.stat()  # ctime, since `cp -p` and `rsync -t` change the content and keep mtime.
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def content_digest(paths: Iterable[Path], cache: str | Path | None = None) -> str:
    """A hash of every byte of these files, in order, whatever their names and dates.

    A large file's hash is kept in the cache until its `file_identity` changes.
    """
    return hashlib.sha256(b"".join(_remembered(path, cache) for path in paths)).hexdigest()


def cached_file(path: Path, blocks: Iterable[bytes]) -> Path:
    """Write `blocks` to this `cache_entry`, unless it is there already and is intact."""
    intact = is_intact([path])
    # The first release sealed no entry, and one in a read-only cache cannot be made again.
    if not (intact or (intact is None and path.exists() and not os.access(path.parent, os.W_OK))):
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.atomic_file(path) as stream:
            stream.writelines(blocks)
        seal([path])
    return path


def cached_folder(entry: Path, build: Callable[[Path], bool], spare: Path) -> Path:
    """A folder of files that `build` wrote: this `cache_entry`, which is made unless it is intact.

    `build` returns whether its result may be kept. If not, or if the cache cannot be written, the
    files are in the new folder `spare`, which the caller deletes.
    """
    if entry.exists() and not _is_whole(entry):
        shutil.rmtree(entry, ignore_errors=True)
    elif entry.exists():
        return entry
    partial = files.partial_path(entry)
    try:
        partial.mkdir(parents=True)
        if not build(partial):
            return Path(shutil.move(partial, spare))
        (partial / _SEAL).write_text(_folder_digest(partial))
        if not _is_whole(entry):  # Another process may have made it meanwhile.
            files.publish_folder(partial, entry)
        return entry
    except OSError:  # The cache is read-only or full.
        spare.mkdir()
        build(spare)
        return spare
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def seal(entry: Sequence[Path]) -> None:
    """Store the digest of an entry's files beside the first."""
    with suppress(OSError):  # An entry with no seal is checked or made again.
        files.write_text(_seal_of(entry), content_digest(entry, entry[0].parent.parent))


def is_intact(entry: Sequence[Path]) -> bool | None:
    """Whether an entry's files match their seal. None if they have none."""
    if not _seal_of(entry).exists():
        return None
    try:
        sealed = _seal_of(entry).read_bytes()
        return sealed == content_digest(entry, entry[0].parent.parent).encode()
    except OSError:
        return False


def _is_whole(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / _SEAL).read_bytes() == _folder_digest(folder).encode()
    return False


def _folder_digest(folder: Path) -> str:
    return content_digest(sorted({*folder.iterdir()} - {folder / _SEAL}), folder.parent.parent)


def _seal_of(entry: Sequence[Path]) -> Path:
    return entry[0].with_suffix(".digest")


def _remembered(path: Path, cache: str | Path | None) -> bytes:
    identity = file_identity(path)
    if (size := identity[1]) <= _PART_BYTES:
        return _hash(path, size)
    entry = cache_entry("digests-v1", identity, cache)
    with suppress(OSError):
        if len(known := entry.read_bytes()) == 32 and any(known):
            return known
    digest = _hash(path, size)
    with suppress(OSError):  # A read-only cache costs only time.
        entry.parent.mkdir(parents=True, exist_ok=True)
        with files.atomic_file(entry) as stream:
            stream.write(digest)
    return digest


def _hash(path: Path, size: int) -> bytes:
    """The SHA-256 of its parts' SHA-256s, so that several threads can read one file."""
    from concurrent.futures import ThreadPoolExecutor

    def part(start: int) -> bytes:
        with path.open("rb") as stream:
            stream.seek(start)
            return hashlib.sha256(stream.read(_PART_BYTES)).digest()

    with ThreadPoolExecutor(_READERS) as pool:
        return hashlib.sha256(b"".join(pool.map(part, range(0, size, _PART_BYTES)))).digest()
