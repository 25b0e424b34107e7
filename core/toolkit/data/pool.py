"""Maps a function over a stream of tasks, in order, on several cores.

The processes are plain subprocesses. `multiprocessing` would either fork a driver that has threads,
or run the main script of a program that uses the Python API once more in each process.
"""

import os
import pickle
import socket
import struct
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any, TypeVar

from toolkit.support.findings import UserError

Task = TypeVar("Task")
Result = TypeVar("Result")

_SIZE = struct.Struct("<Q")
_ONE_THREAD = {
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def map_in_threads(
    function: Callable[[Task], Result], tasks: Iterable[Task], count: int
) -> Generator[Result, None, None]:
    """Only a few tasks for each thread are in memory at a time."""
    pool = ThreadPoolExecutor(count)
    pending: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending.append(pool.submit(function, task))
            while pending and (len(pending) > 3 * count or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def map_in_processes(
    function: Callable[[Task], Result], tasks: Iterable[Task], count: int
) -> Generator[Result, None, None]:
    """`function` is pickled once. The processes end when this generator is closed."""
    setup, own = pickle.dumps(function), threading.local()
    started: list[_Process] = []
    starting, is_over = threading.Lock(), False

    def call(task: Task) -> Any:
        if not hasattr(own, "process"):
            with starting:
                if is_over:
                    return None
                own.process = _Process()
                started.append(own.process)
            own.process.ask(setup)
        return pickle.loads(own.process.ask(pickle.dumps(task)))

    try:
        with closing(map_in_threads(call, tasks, count)) as results:
            yield from results
    finally:
        with starting:
            is_over = True
        for process in started:
            process.popen.kill()
        for process in started:
            process.close()


class _Process:
    def __init__(self) -> None:
        try:
            self._socket, theirs = socket.socketpair()
            with theirs:
                code = f"from {__name__} import _serve; _serve({theirs.fileno()})"
                self.popen = subprocess.Popen(
                    [sys.executable, "-P", "-c", code],
                    stdin=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | _ONE_THREAD,
                    process_group=0,  # Ctrl+C is for the driver alone.
                )
        except OSError as error:
            raise _failure(f"could not start: {error.strerror}") from None

    def ask(self, question: bytes) -> bytes:
        try:
            _send(self._socket, question)
            return _receive(self._socket)
        except (OSError, EOFError):
            status = self.popen.wait()
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            raise _failure(how) from None

    def close(self) -> None:
        self.popen.communicate()
        self._socket.close()


def _failure(how: str) -> UserError:
    fix = "If memory or processes ran out, set RAYON_NUM_THREADS to use fewer processes."
    return UserError(f"A tokenizing process {how}.", fix, code="tokenizer")


def _serve(descriptor: int) -> None:
    def exit_with_the_driver() -> None:
        os.read(0, 1)  # Nothing is ever written: this returns when the driver is gone.
        os._exit(1)

    threading.Thread(target=exit_with_the_driver, daemon=True).start()
    with socket.socket(fileno=descriptor) as channel, suppress(ConnectionError, EOFError):
        channel.setblocking(True)
        function = pickle.loads(_receive(channel))
        _send(channel, b"")
        while True:
            _send(channel, pickle.dumps(function(pickle.loads(_receive(channel)))))


def _send(channel: socket.socket, message: bytes) -> None:
    channel.sendall(_SIZE.pack(len(message)))
    channel.sendall(message)


def _receive(channel: socket.socket) -> bytes:
    def exactly(size: int) -> bytes:
        received = b""
        while len(received) < size:
            # In one call. A pipe gives 64 KiB at a time, and each read would wait for the GIL.
            if not (part := channel.recv(size - len(received), socket.MSG_WAITALL)):
                raise EOFError
            received += part
        return received

    return exactly(*_SIZE.unpack(exactly(_SIZE.size)))
