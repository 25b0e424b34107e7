"""How a problem reaches the user: what is wrong, where, and what to do."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Literal, Self, get_args

from toolkit.support.redaction import redact_texts

Severity = Literal["error", "warning", "info"]
Scope = Literal[
    "settings", "batch", "devices", "memory", "disk", "folder", "host", "source", "data", "run"
]
# The codes that are in common use. A finding with one of them need not declare its scope.
_USUAL_CODES: dict[Scope, tuple[str, ...]] = {
    "settings": ("setting", "unknown-setting"),
    "batch": ("batch",),
    "devices": ("devices", "bf16"),
    "memory": ("memory",),
    "disk": ("disk",),
    "folder": ("folder-has-run", "folder-in-use", "output-dir"),
    "host": ("port", "compile"),
    "source": ("data", "hub"),
    "data": ("record", "tokenizer"),
}


@dataclass(frozen=True)
class Finding:
    """One result of a check. The values of the environment's secrets are masked in its text.

    Attributes:
        severity: "error" refuses the launch. "warning" and "info" are only shown.
        code: A stable name for scripts to match.
        message: What is wrong, and where.
        fix: What to do about it.
        scope: What it is about, which decides where it applies. See docs/reference/planning.md.
    """

    severity: Severity
    code: str
    message: str
    fix: str = ""
    scope: Scope | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.severity not in get_args(Severity):
            raise ValueError(f"severity is error, warning or info, not {self.severity!r}")
        if self.scope is None:
            usual = (scope for scope, codes in _USUAL_CODES.items() if self.code in codes)
            object.__setattr__(self, "scope", next(usual, "run"))
        if self.scope not in get_args(Scope):
            raise ValueError(f"scope is one of {', '.join(get_args(Scope))}, not {self.scope!r}")
        for name in ("message", "fix"):
            object.__setattr__(self, name, redact_texts(getattr(self, name)))

    @staticmethod
    def gather(*checks: Iterable["Finding"]) -> list["Finding"]:
        """Collect the findings of all checks. A `UserError` ends only the check that raised it."""
        findings: list[Finding] = []
        for check in checks:
            try:
                for finding in check:
                    findings.append(finding)
            except UserError as error:
                findings += error.findings
        return findings


class UserError(Exception):
    """A problem that the user can fix. It is shown as findings, never as a traceback."""

    def __init__(self, message: str, fix: str = "", *, code: str = "input") -> None:
        super().__init__(redact_texts(message))
        self.findings = [Finding("error", code, message, fix)]

    @classmethod
    def of(cls, findings: Iterable[Finding]) -> Self:
        """One error that carries several findings."""
        listed = list(findings)
        error = cls("\n".join(finding.message for finding in listed))
        error.findings = listed
        return error


def has_errors(findings: Iterable[Finding], scopes: Container[object] = get_args(Scope)) -> bool:
    return any(finding.severity == "error" and finding.scope in scopes for finding in findings)


def did_you_mean(word: str, known: Iterable[str], otherwise: str) -> str:
    matches = get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f"Did you mean {matches[0]}?" if matches else otherwise


def bad_path(error: OSError) -> Finding:
    """A path that the system refuses outright: too long, a loop of links, or forbidden."""
    return Finding(
        "error", "path", f"Cannot use {error.filename}: {error.strerror}.", "Check the path."
    )


def unreadable(error: OSError) -> UserError:
    message = f"Cannot read {error.filename}: {error.strerror}."
    return UserError(message, "Check the path and its permissions.", code="unreadable")


def summarize(error: BaseException) -> str:
    """An exception as the last line of its traceback."""
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
