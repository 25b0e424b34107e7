"""The MindSpeed-LLM checkout, and the CANN installation that it needs."""

import os
from collections.abc import Iterator
from pathlib import Path

from toolkit import Finding
from toolkit.data import user_path
from toolkit_megatron.settings import PretrainSettings

SCRIPT = "pretrain_gpt.py"
# Many releases report version 0.0.1, so this bundled launch script identifies the release.
_EXAMPLE = "examples/mindspore/gemma2/pretrain_gemma2_9b_ms.sh"
_ATTENTION = "mindspeed_llm/core/transformer/custom_dot_product_attention.py"
_CANN_VARIABLES = ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME")


def folder(settings: PretrainSettings) -> Path:
    return user_path(settings.mindspeed_dir or ".").absolute()


def is_there(settings: PretrainSettings) -> bool:
    return (folder(settings) / SCRIPT).is_file() and (folder(settings) / "mindspeed_llm").is_dir()


def names_its_format(settings: PretrainSettings) -> bool:
    """From v26.1.0 the launcher adds `--ckpt-format torch`, which is no longer the default."""
    return _has(settings, _EXAMPLE, b"--ckpt-format")


def is_v2_2(settings: PretrainSettings) -> bool:
    """Only v2.2.0 keeps documents apart by their position ids, and its script reads that flag."""
    return _has(settings, SCRIPT, b"not args.reset_position_ids")


def interleaves_samples(settings: PretrainSettings) -> bool:
    """Before v26.0.0, attention within documents flattens a micro-batch position by position."""
    return _has(settings, _ATTENTION, b"(s b) h d")


def check(settings: PretrainSettings) -> Iterator[Finding]:
    if not is_there(settings):
        message = f"{folder(settings)} has no {SCRIPT} beside a folder mindspeed_llm."
        yield Finding("error", "checkout", message, "Give the checkout with --mindspeed-dir.")
    elif not (folder(settings) / _EXAMPLE).is_file():
        message = (
            f"This version of MindSpeed-LLM has no Gemma2 on MindSpore: {_EXAMPLE} is missing."
        )
        yield Finding("error", "checkout", message, "Check out a version from v2.2.0 to v26.1.0.")
    if not any(
        os.environ.get(name) and Path(os.environ[name]).is_dir() for name in _CANN_VARIABLES
    ):
        message = f"CANN is not set up in this shell: {_CANN_VARIABLES[0]} names no folder."
        fix = "Source its set_env.sh, usually in /usr/local/Ascend/ascend-toolkit."
        yield Finding("error", "cann", message, fix)


def _has(settings: PretrainSettings, name: str, text: bytes) -> bool:
    try:
        return text in (folder(settings) / name).read_bytes()
    except OSError:
        return False
