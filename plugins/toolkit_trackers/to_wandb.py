"""Weights & Biases, as its own variables and `wandb login` have set it up."""

import os
import re
import uuid
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from toolkit import Finding, Outcome
from toolkit_trackers.tracker import Point, Tracker, home

_NOT_IN_A_PROJECT = re.compile(r"[/\\#?%:]")
_DELETED = "previously created and deleted"  # The server's words. The error has no code.


class WeightsAndBiases(Tracker):
    def libraries(self) -> list[str]:
        return ["wandb"]

    def check(self) -> Iterator[Finding]:
        """With no login, wandb would ask for one in the middle of the progress display."""
        settings = _wandb().Settings()
        # `wandb.login` would find the same key, but also write to the user's files.
        from wandb.sdk.lib.wbauth import read_netrc_auth

        try:
            settings.update_from_system_settings()
            settings.update_from_env_vars(dict(os.environ))
            needs_key = not (settings.api_key or settings.identity_token_file)
            needs_key &= settings.mode not in ("offline", "dryrun", "disabled")
            lacks_login = needs_key and not read_netrc_auth(host=settings.base_url)
        except Exception as error:
            message = f"wandb refuses its settings: {' '.join(str(error).split())[:300]}"
            yield Finding(
                "error", "tracker", message, "Correct WANDB_* variables, or log in again."
            )
            return
        if lacks_login:
            fix = "Run `wandb login`, or set WANDB_API_KEY, or WANDB_MODE=offline."
            yield Finding("error", "tracker", "--report-to wandb has no login.", fix)

    def open(self, run_id: str | None) -> str:
        run_id = run_id or os.environ.get("WANDB_RUN_ID")
        try:
            self._session = self._init(run_id)
        except _wandb().Error as error:
            if _DELETED not in str(error):
                raise
            print(f"The W&B run {run_id} was deleted, so this run gets a new one.")
            self._session = self._init(None)
        # Use our own step axis: W&B's drops steps that go backwards, as they do after a resume.
        for split in ("train", "eval"):
            self._session.define_metric(f"{split}/*", step_metric="step")
        return self._session.id

    def send(self, points: Sequence[Point]) -> None:
        for point in points:
            self._session.log({"step": point.step, **point.tagged})

    def close(self, outcome: Outcome) -> None:
        self._session.summary["status"] = outcome.status
        self._session.finish(exit_code=int(outcome.status == "failed"))

    def _init(self, run_id: str | None) -> Any:
        wandb, run, shared = _wandb(), self.run, self.run.shareable_settings()
        home(run).mkdir(exist_ok=True)
        # W&B's metadata has the command line, and so any secret in the settings or after `--`.
        may_leak = run.extra_args or shared != run.settings.model_dump(mode="json")
        private = {"x_disable_meta": True} if may_leak else {}
        return wandb.init(
            id=run_id or uuid.uuid4().hex[:12],
            resume="allow",
            project=os.environ.get("WANDB_PROJECT") or _NOT_IN_A_PROJECT.sub("-", run.recipe),
            name=os.environ.get("WANDB_NAME") or run.folder.name,
            dir=os.environ.get("WANDB_DIR") or home(run),
            config=shared,
            reinit="create_new",  # Another plugin may have a W&B run of its own.
            settings=wandb.Settings(console="off", quiet=True, **private),
        )


def _wandb() -> ModuleType:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb
