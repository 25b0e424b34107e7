"""Weights & Biases, as its own variables and `wandb login` have set it up."""

import os
import re
import uuid
from collections.abc import Iterator, Sequence
from netrc import NetrcParseError, netrc
from pathlib import Path
from types import ModuleType
from urllib.parse import urlsplit

from toolkit import Finding, Outcome
from toolkit_trackers.tracker import Point, Tracker, home

_NOT_IN_A_PROJECT = re.compile(r"[/\\#?%:]")


class WeightsAndBiases(Tracker):
    def libraries(self) -> list[str]:
        return ["wandb"]

    def check(self) -> Iterator[Finding]:
        """With no login, wandb would ask for one in the middle of the progress display."""
        settings = _wandb().Settings()
        try:
            settings.update_from_system_settings()
            settings.update_from_env_vars(dict(os.environ))
        except Exception as error:
            message = f"wandb refuses its settings: {' '.join(str(error).split())[:300]}"
            yield Finding("error", "tracker", message, "Correct the WANDB_* variables.")
            return
        login = settings.api_key or settings.identity_token_file or _in_netrc(settings.base_url)
        if not login and settings.mode not in ("offline", "dryrun", "disabled"):
            fix = "Run `wandb login`, or set WANDB_API_KEY, or WANDB_MODE=offline."
            yield Finding("error", "tracker", "--report-to wandb has no login.", fix)

    def open(self, run_id: str | None) -> str:
        wandb, run = _wandb(), self.run
        home(run).mkdir(exist_ok=True)
        self._session = wandb.init(
            id=run_id or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12],
            resume="allow",
            project=os.environ.get("WANDB_PROJECT") or _NOT_IN_A_PROJECT.sub("-", run.recipe),
            name=os.environ.get("WANDB_NAME") or run.folder.name,
            dir=os.environ.get("WANDB_DIR") or home(run),
            config=run.shareable_settings(),
            reinit="create_new",  # Another plugin may have a W&B run of its own.
            settings=wandb.Settings(console="off", quiet=True),
        )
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


def _in_netrc(url: str) -> bool:
    """Whether `wandb login` left a key in netrc. Calling `wandb.login` would write user files."""
    path = Path(os.environ.get("NETRC") or "~/.netrc").expanduser()
    try:
        return netrc(path).authenticators(urlsplit(url).netloc) is not None
    except (OSError, NetrcParseError):
        return False


def _wandb() -> ModuleType:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb
