"""Asks the Hugging Face hub, or its cache, for a dataset's list of files and for the files."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from toolkit.data.cache import cache_entry
from toolkit.data.records import data_suffix
from toolkit.support import files
from toolkit.support.findings import UserError
from toolkit.support.redaction import redact

_SAMPLE_BYTES = 1 << 22


@dataclass(frozen=True)
class Listing:
    sizes: dict[str, int]  # By path.
    configs: dict[str, Any]
    is_complete: bool = True


@cache
def listing_of(repository: str) -> Listing:
    """From the hub. Offline, the hub's last answer, so that a file that is not cached is missed."""
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    url = f"{constants.ENDPOINT}/api/datasets/{repository}?blobs=true"
    kept = cache_entry("listings-v1", repository)
    try:
        asking: dict[str, Any] = {"retry_on_exceptions": (), "timeout": 20}
        response = http_backoff("GET", url, headers=build_hf_headers(), **asking)
        hf_raise_for_status(response)
        info = response.json()
        sizes = {file["rfilename"]: file.get("size", 0) for file in info["siblings"]}
        listing = Listing(sizes, _configs(info.get("cardData")))
    except Exception as error:  # The hub's client raises its own errors and its HTTP library's.
        with suppress(UserError), files.read_versioned(kept, 1) as stored:
            return Listing(stored["sizes"], stored["configs"])
        with suppress(Exception):
            return _listing_of_cache(repository)
        raise _unreachable(repository, error) from None
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        files.write_versioned(kept, 1, asdict(listing))
    return listing


def _listing_of_cache(repository: str) -> Listing:
    """For a dataset that another program downloaded."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.repocard import metadata_load

    folder = Path(snapshot_download(repository, repo_type="dataset", local_files_only=True))
    sizes = {str(p.relative_to(folder)): p.stat().st_size for p in folder.rglob("*") if p.is_file()}
    card = metadata_load(folder / "README.md") if "README.md" in sizes else None
    return Listing(sizes, _configs(card), is_complete=False)


def _configs(card: dict[str, Any] | None) -> dict[str, Any]:
    declared = (card or {}).get("configs") or ()
    return {str(c["config_name"]): c for c in declared if isinstance(c["config_name"], str | Real)}


def cached(repository: str, path: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repository, path, repo_type="dataset")
    return Path(found) if isinstance(found, str) else None


def download(repository: str, path: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        if "README.md" in listing_of(repository).sizes:  # For `_listing_of_cache`, elsewhere.
            hf_hub_download(repository, "README.md", repo_type="dataset")
        return Path(hf_hub_download(repository, path, repo_type="dataset"))
    except Exception as error:
        raise _unreachable(repository, error) from None


@contextmanager
def head_of(repository: str, path: str, records: int) -> Iterator[tuple[Path, bool]]:
    """A local file that starts as this one does, and whether it may end inside a record."""
    size = listing_of(repository).sizes[path]
    if cached(repository, path) or size <= _SAMPLE_BYTES:
        yield download(repository, path), False
        return
    from huggingface_hub import HfFileSystem
    from pyarrow import parquet

    with TemporaryDirectory(prefix="toolkit-") as scratch:
        head, is_parquet = Path(scratch, Path(path).name), data_suffix(path) == ".parquet"
        try:
            with HfFileSystem().open(f"datasets/{repository}/{path}", cache_type="none") as remote:
                if is_parquet:
                    rows = next(parquet.ParquetFile(remote).iter_batches(records, [0]))
                    with parquet.ParquetWriter(head, rows.schema) as writer:
                        writer.write_batch(rows)
                else:
                    head.write_bytes(remote.read(_SAMPLE_BYTES))
        except Exception as error:
            raise _unreachable(repository, error) from None
        yield head, not is_parquet


def _unreachable(repository: str, error: Exception) -> UserError:
    reason = redact(str(error).strip().partition("\n")[0])
    return UserError(
        f"{repository} is not a path here, and the hub did not give that dataset: {reason}",
        "Check the name, the network and HF_TOKEN, or give the path of a local copy.",
        code="hub",
    )
