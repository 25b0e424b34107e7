"""The files under one URL, through fsspec. Any failure of the store is raised as a `StoreError`."""

import errno
import hashlib
import io
import os
import posixpath
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from toolkit import UserError

_BLOCK_BYTES = 2**23
_STREAMS = 8
_FILE_PAUSES = (0.5, 2)  # Seconds before each further try of one file.
_S3_FIX = (
    "Check that the bucket exists, and AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and "
    "AWS_ENDPOINT_URL."
)
_OTHER_FIX = "Check the URL, the store's permissions and the credentials in the environment."


class StoreError(UserError):
    """A failure that a later try may not meet."""


class Store:
    """Names are relative to the URL."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.halted = threading.Event()
        """Once set, every transfer fails at its next block."""
        self._is_s3 = url.startswith("s3://")
        with self._asking("open"):
            self._fs, self._root = _s3(url) if self._is_s3 else _other(url)

    def names(self) -> set[str]:
        """What lies directly under the URL."""
        with self._asking("list"), suppress(FileNotFoundError):
            found = self._fs.ls(self._root, detail=False)
            return {posixpath.basename(path.rstrip("/")) for path in found}
        return set()

    def sizes(self) -> dict[str, int]:
        """Every file under the URL. fsspec leaves out a folder that it fails to list."""
        with self._asking("list"):
            found = self._fs.find(self._root, detail=True)
        return {posixpath.relpath(path, self._root): info["size"] for path, info in found.items()}

    def size(self, name: str) -> int | None:
        with self._asking("read"), suppress(FileNotFoundError):
            return int(self._fs.info(self._path(name))["size"])
        return None

    def read(self, name: str) -> bytes | None:
        with self._asking("read"), suppress(FileNotFoundError):
            return bytes(self._fs.cat_file(self._path(name)))
        return None

    def download(self, name: str, target: Path) -> str | None:
        """Returns the SHA-256 of what arrived, or None if the store has no such file."""
        target.parent.mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256()
        with target.open("wb") as stream:
            try:
                for block in self._blocks(name):
                    digest.update(block)
                    stream.write(block)
            except FileNotFoundError:
                target.unlink()
                return None
            stream.flush()
            os.fsync(stream.fileno())
        return digest.hexdigest()

    def upload(self, source: BinaryIO, name: str) -> str:
        """Returns the SHA-256 of what was sent. A failure may leave part of the file there."""
        digest, path = hashlib.sha256(), self._path(name)
        with self._asking("write to"):
            if not self._is_s3:  # S3 has no folders.
                self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
            with self._fs.open(path, "wb") as stream:
                while block := source.read(_BLOCK_BYTES):
                    self._heed_halt()
                    digest.update(block)
                    stream.write(block)
            self._sync(name)
        return digest.hexdigest()

    def replace(self, source: BinaryIO, name: str) -> None:
        """Upload a file so that a reader finds the old one or the new one, and never a part."""
        partial = posixpath.join(posixpath.dirname(name), f".{posixpath.basename(name)}.partial")
        self.upload(source, partial)
        with self._asking("write to"):
            self._fs.mv(self._path(partial), self._path(name))
            self._sync(posixpath.dirname(name))

    def delete(self, name: str) -> None:
        with self._asking("delete from"), suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))

    def delete_if_empty(self, folder: str) -> None:
        with self._asking("delete from"):
            self._delete_if_empty(self._path(folder))

    def test_writing(self, leave_no_folder: bool) -> None:
        missing, path, probe = [], self._root, f".write-test-{uuid.uuid4().hex}"
        with self._asking("read"):
            while leave_no_folder and path.strip("/") and not self._fs.exists(path):
                missing.append(path)
                path = posixpath.dirname(path)
        try:
            self.upload(io.BytesIO(b"test"), probe)
            self.delete(probe)
        finally:
            for path in missing:
                with suppress(StoreError), self._asking("delete from"):
                    self._delete_if_empty(path)

    def each(self, transfer: Callable[[str], object], names: Collection[str]) -> None:
        """Call `transfer` for several names at a time, and again where the store fails."""
        errors: list[Exception] = []

        def attempt(name: str) -> None:
            for pause in (*_FILE_PAUSES, None):
                try:
                    if not errors:
                        transfer(name)
                    return
                except Exception as error:
                    if pause is None or self.halted.is_set() or not isinstance(error, StoreError):
                        return errors.append(error)
                    time.sleep(pause)

        if names:
            # Unlike an executor's, these threads do not keep the process from exiting.
            with ThreadPool(min(_STREAMS, len(names))) as pool:
                pool.map(attempt, names, chunksize=1)
        if errors:
            raise errors[0]

    def _blocks(self, name: str) -> Iterator[bytes]:
        """A generator, so that the caller's own errors are not blamed on the store."""
        with self._asking("read", FileNotFoundError), self._fs.open(self._path(name)) as stream:
            while block := stream.read(_BLOCK_BYTES):
                self._heed_halt()
                yield block

    def _delete_if_empty(self, path: str) -> None:
        # pyarrow's rmdir is recursive, so look first.
        with suppress(FileNotFoundError):
            if self._fs.isdir(path) and not self._fs.ls(path, detail=False):
                self._fs.rmdir(path)

    def _sync(self, name: str) -> None:
        """A mounted disk outlives the machine, but the page cache does not."""
        if not isinstance(self._fs, LocalFileSystem):
            return
        for entry in (Path(name), *Path(name).parents):
            descriptor = os.open(Path(self._root, entry), os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # As in FUSE.
                    raise
            finally:
                os.close(descriptor)

    def _heed_halt(self) -> None:
        if self.halted.is_set():
            raise InterruptedError("the process is exiting")

    def _path(self, name: str) -> str:
        return posixpath.join(self._root, name)

    @contextmanager
    def _asking(self, verb: str, *expected: type[OSError]) -> Iterator[None]:
        try:
            yield
        except (UserError, *expected):  # type: ignore[misc]
            raise
        except Exception as error:  # Each of fsspec's backends has exceptions of its own.
            reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            message = f"Cannot {verb} the mirror {self.url}: {reason}."
            raise StoreError(
                message, _S3_FIX if self._is_s3 else _OTHER_FIX, code="mirror"
            ) from None


def _s3(url: str) -> tuple[Any, str]:
    """pyarrow's client is installed already, whereas s3fs pins both fsspec and botocore."""
    from fsspec.implementations.arrow import ArrowFSWrapper
    from pyarrow.fs import S3FileSystem

    class S3(ArrowFSWrapper):  # type: ignore[misc]
        @classmethod
        def _strip_protocol(cls, path: str) -> str:
            return path  # A key is not a URL, and may hold a colon or a hash.

    variable = os.environ.get
    client = S3FileSystem(
        region=variable("AWS_REGION") or variable("AWS_DEFAULT_REGION"),
        endpoint_override=variable("AWS_ENDPOINT_URL_S3") or variable("AWS_ENDPOINT_URL"),
        background_writes=False,  # They queue in memory without limit on a slow link.
        allow_delayed_open=True,  # A small file takes one request.
        connect_timeout=5,
        request_timeout=10,  # Of silence. At exit, pyarrow waits out three of these.
    )
    return S3(client, skip_instance_cache=True), url.removeprefix("s3://")


def _other(url: str) -> tuple[Any, str]:
    protocol = url.partition(":")[0]
    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError:
        fix = "Use one such as s3, gs, az, sftp or file."
        message = f"The mirror {url} has the protocol {protocol}, which fsspec does not know."
        raise UserError(message, fix, code="mirror") from None
    except ImportError as error:
        package = (getattr(error.__cause__, "name", None) or protocol).partition(".")[0]
        message = f"The mirror {url} needs {package}, which is not installed."
        raise UserError(message, f"pip install {package}", code="mirror") from None
    # Another machine may write to the store, so no listing is cached.
    return fsspec.core.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)
