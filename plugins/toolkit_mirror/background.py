"""The thread that keeps a live run's mirror up to date, and retries until the launch ends."""

import atexit
import shlex
import sys
import threading
from collections.abc import Collection
from concurrent.futures import Future

from toolkit import Checkpoint, Run, RunFolder, Settings, UserError
from toolkit_mirror.store import Store
from toolkit_mirror.upload import Upload

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0
_QUIET_FAILURES = 1  # A failure that the next try mends is not worth a warning.
_LAST_TRIES = 5
_RESTART_WAIT_SECONDS = 5
_EXIT_WAIT_SECONDS = 5


class Mirror:
    """One for each driver process. It outlasts the restarts of `--max-restarts`."""

    def __init__(self, run: Run[Settings], url: str) -> None:
        self._url, self._folder, self._options = url, run.folder, run.options
        keep = run.options.keep_checkpoints
        self._keep = keep if keep or "keep_checkpoints" in run.given else None
        self._store: Store | None = None
        self._upload: Upload | None = None
        self._state = threading.Condition()
        self._asked: dict[int, list[Future[None]]] = {}  # The steps that are not yet copied.
        self._late: set[int] = set()  # Those copied after their futures had failed.
        self._requests, self._served = 1, 0
        self._failures = self._crashes = 0
        self._error: UserError | None = None
        self._damaged: list[int] = []
        self._has_told = self._is_exiting = False
        self._thread = threading.Thread(target=self._serve, name="mirror", daemon=True)
        self._thread.start()
        atexit.register(self._exit)

    def copy(self, checkpoint: Checkpoint) -> Future[None] | None:
        with self._state:
            if checkpoint.step in self._late:
                self._late.remove(checkpoint.step)
                return None
            future: Future[None] = Future()
            self._asked.setdefault(checkpoint.step, []).append(future)
            self._request()
            return future

    def finish(self, failed: bool) -> None:
        """Wait until all is copied. Raises `UserError` if the store keeps failing."""
        self._crashes += failed
        # A restart may follow, and must not wait for the store. The thread goes on meanwhile.
        hurried = failed and self._crashes <= self._options.max_restarts
        with self._state:
            self._failures, self._has_told = 0, False
            self._request()
            if not self._state.wait_for(
                self._is_settled, _RESTART_WAIT_SECONDS if hurried else None
            ):
                return
            if self._served < self._requests or self._damaged:
                self._has_told = True
                error = damage_error(self._damaged) if self._error is None else self._error
                raise UserError(f"{self._shortfall()}\n{error}", self._advice(error), code="mirror")

    def _request(self) -> None:
        self._requests += 1
        self._state.notify_all()

    def _is_settled(self) -> bool:
        is_hopeless = self._failures and self._error and _is_refusal(self._error)
        return bool(self._served == self._requests or self._failures >= _LAST_TRIES or is_hopeless)

    def _serve(self) -> None:
        while True:
            with self._state:
                self._state.wait_for(lambda: self._served < self._requests or self._is_exiting)
                request, asked = self._requests, dict(self._asked)
            if self._is_exiting:
                return
            try:
                damaged = self._opened().run(self._steps)
            except Exception as error:
                self._fail(error, request)
                continue
            with self._state:
                # A step that has waited through a whole pass is damaged, or is gone.
                for step in [step for step in asked if self._asked.get(step) is asked[step]]:
                    for future in self._asked.pop(step):
                        future.set_exception(damage_error([step]))
                self._served, self._damaged = request, damaged
                self._failures, self._error = 0, None
                self._state.notify_all()

    def _opened(self) -> Upload:
        if self._upload is None:
            self._store, options = Store(self._url), self._options
            # The last to register runs first, and this must precede the store's own clean-up.
            atexit.register(self._exit)
            # A run that selects its best checkpoint needs the earlier ones to resume exactly.
            selects = bool(options.load_best_model_at_end or options.early_stopping_patience)
            self._upload = Upload(self._store, self._folder, self._keep, selects, self._copied)
        return self._upload

    def _steps(self) -> list[int]:
        with self._state:
            return [*self._asked]

    def _copied(self, step: int) -> None:
        with self._state:
            if (futures := self._asked.pop(step, None)) == []:
                self._late.add(step)
            for future in futures or ():
                future.set_result(None)

    def _fail(self, error: Exception, request: int) -> None:
        if not isinstance(error, UserError):
            error = UserError(f"The copy failed with {error!r}.", code="mirror")
        with self._state:
            self._failures, self._error = self._failures + 1, error
            if self._failures > _QUIET_FAILURES or _is_refusal(error):
                for futures in self._asked.values():
                    while futures:
                        futures.pop().set_exception(error)
            self._state.notify_all()
            pause = min(
                _FIRST_PAUSE_SECONDS * 2 ** min(self._failures - 1, 9), _LONGEST_PAUSE_SECONDS
            )
            self._state.wait_for(lambda: self._requests > request or self._is_exiting, pause)

    def _shortfall(self) -> str:
        steps = {*self._asked, *self._damaged}
        lacks = [_checkpoints(steps)] if steps else []
        if self._served < self._requests:
            lacks += ["the last events", *["final/"] * RunFolder(self._folder).final.exists()]
        return f"The mirror {self._url} is incomplete. It may lack {'; '.join(lacks)}."

    def _advice(self, error: UserError | None = None) -> str:
        command = shlex.join(["toolkit", "mirror", str(self._folder)])
        if error and _is_refusal(error):
            return f"Keep the run folder, and copy it elsewhere: {command} --to URL"
        if self._served == self._requests:
            return "All else was copied."
        return f"Keep the run folder until this has finished the copy: {command}"

    def _exit(self) -> None:
        """Ctrl+C or Slurm's time limit may have cut the wait short."""
        with self._state:
            if self._is_exiting:
                return
            if self._served < self._requests and not self._has_told:
                print(f"warning {self._shortfall()}\n        {self._advice()}", file=sys.stderr)
            self._is_exiting = True
            self._state.notify_all()
        if self._store:
            self._store.halted.set()
        self._thread.join(_EXIT_WAIT_SECONDS)


def damage_error(steps: Collection[int]) -> UserError:
    message = f"Damage in the run folder keeps {_checkpoints(steps)} from being copied."
    return UserError(message, "Check the disk.", code="mirror")


def _checkpoints(steps: Collection[int]) -> str:
    plural = "s" * (len(steps) > 1)
    return f"the checkpoint{plural} of step{plural} {', '.join(map(str, sorted(steps)))}"


def _is_refusal(error: UserError) -> bool:
    return error.findings[0].code == "mirror-taken"
