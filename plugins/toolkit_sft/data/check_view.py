"""What `toolkit data check` prints."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.text import Text

from toolkit import Finding, UserError
from toolkit_sft.data.report import CUT_COMPLETION, CUT_PROMPT, FileReport, Survey
from toolkit_sft.planning.inspection import context_length, study, untokenized
from toolkit_sft.settings import SftSettings, load_recipe

_REFUSED = 2
_BINS, _BAR = 8, 40
_EXAMPLE_CHARS = 1200
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(given: dict[str, Any], as_json: bool) -> int:
    """Returns the exit code."""
    if empty := [name for name, value in given.items() if value == ""]:
        raise UserError(f"The {empty[0].replace('_', ' ')} is empty.", "Is a shell variable unset?")
    values = {**load_recipe().values, "dev_file": None, **given}
    findings: list[Finding] = []
    tokenized = False
    if "model_name" in given:
        if isinstance(positions := context_length(given["model_name"]), int):
            values["max_length"] = max(2, min(values["max_length"], positions))
        studied = study(SftSettings(**values), with_model=False)
        found, findings, tokenized = studied.survey, [*studied.findings], bool(studied.tokenizing)
    else:
        found = untokenized(SftSettings(**values))
    findings += found.findings(given["skip_invalid"])
    refused = any(finding.severity == "error" for finding in findings)
    if as_json:
        print(json.dumps(_as_json(found, tokenized, findings), indent=2))
        return _REFUSED if refused else 0
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for report in found.files:
        if report.rows:
            _print_report(console, report, tokenized, found)
    if refused:
        raise UserError.of(findings)
    for finding in findings:
        _print_row(
            console, finding.severity, "\n".join(filter(None, (finding.message, finding.fix)))
        )
    return 0


def _as_json(found: Survey, tokenized: bool, findings: list[Finding]) -> dict[str, Any]:
    def about(report: FileReport) -> dict[str, Any]:
        problems: list[dict[str, Any]] = [
            {"line": bad.line, "message": f"{bad.message} {bad.fix}."} for bad in report.problems
        ]
        for whole_file in report.findings(skip_invalid=True):
            if whole_file.severity == "error":
                line = re.match(rf"{re.escape(report.name)}\S*, lines? (\d+)", whole_file.message)
                message = f"{whole_file.message} {whole_file.fix}"
                if line or not problems or not report.is_whole:
                    problems.append({"line": line and int(line[1]), "message": message})
        cut = {"prompts": report.remarks[CUT_PROMPT], "completions": report.remarks[CUT_COMPLETION]}
        return {
            "format": report.layout,
            "rows": report.rows,
            "problems": problems,
            "duplicates": report.duplicates,
            "length_unit": "tokens" if tokenized else "characters",
            "lengths": [{"from": a, "to": b, "count": n} for a, b, n in _histogram(report.lengths)],
            "cut": cut if tokenized else None,
            "example": [{"text": text, "supervised": learnt} for text, learnt in report.example],
        }

    dev = found.dev and {**about(found.dev), "overlap": found.overlap}
    sources = [{"name": report.name, **about(report)} for report in found.train_sources]
    listed = [asdict(finding) for finding in findings]
    return {**about(found.train), "sources": sources, "dev": dev, "findings": listed}


def _print_report(console: Console, report: FileReport, tokenized: bool, found: Survey) -> None:
    console.print(report.name, style="bold")
    mixed = ", ".join(f"{name} ({count:,})" for name, count in report.layouts.most_common())
    _print_row(console, "Layout", mixed if len(report.layouts) > 1 else report.layout)
    _print_row(console, "Rows", f"{report.rows:,} usable, {len(report.problems):,} invalid")
    _print_row(console, "Duplicates", f"{report.duplicates:,}")
    if found.dev_sources and report is found.dev_sources[-1]:
        _print_row(console, "Overlap", f"{found.overlap:,} with a prompt of {found.train.name}")
    bins = list(_histogram(report.lengths))
    most = max(count for _, _, count in bins)
    bars = [f"{a:>7,} - {b:<7,} {'#' * -(-_BAR * n // most):<{_BAR}} {n:,}" for a, b, n in bins]
    unit = f"{report.lengths.total():,} sequences, in tokens" if tokenized else "in characters"
    _print_row(console, "Lengths", "\n".join([unit, *bars]))
    prompts, answers = report.remarks[CUT_PROMPT], report.remarks[CUT_COMPLETION]
    cut = f"{prompts:,} in the prompt, {answers:,} in the answer"
    _print_row(console, "Rows cut", cut if tokenized else "--model-name counts them, in tokens")
    if any(report is source for source in found.train_sources):
        # Brackets carry the highlight into a pipe or a log, where colour is lost.
        _print_row(console, "Example", "what is supervised is in [[double brackets]]")
        for text, learnt in report.example:
            shown = f"[[{_short(text)}]]" if learnt else _short(text)
            console.print(shown, style="bold green" if learnt else "dim", end="")
        console.print()
    console.print()


def _print_row(console: Console, label: str, text: str) -> None:
    console.print(Text.assemble((f"{label:<12}", "bold"), text.replace("\n", "\n" + " " * 12)))


def _short(text: str) -> str:
    half = _EXAMPLE_CHARS // 2
    if len(text) > _EXAMPLE_CHARS:
        text = (
            f"{text[:half]} (... {len(text) - 2 * half:,} characters not shown ...) {text[-half:]}"
        )
    # Logs are full of escape codes, which the terminal would obey.
    return _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text)


def _histogram(lengths: Counter[int]) -> Iterator[tuple[int, int, int]]:
    if lengths:
        low, high = min(lengths), max(lengths)
        width = (high - low) // _BINS + 1
        for start in range(low, high + 1, width):
            count = sum(n for length, n in lengths.items() if start <= length < start + width)
            yield start, min(start + width - 1, high), count
