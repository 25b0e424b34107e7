"""Recognises secrets by their name or their shape, so that none is copied from a user's file."""

import re
from typing import Any

from toolkit import blank

SECRET = blank("a secret")
_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|PASS|PWD|CREDENTIALS?|AUTH|AUTHORIZATION|PAT"
    r"|KEY|KEY_ID|APIKEY|AK|SK|WEBHOOK(_URL)?)\d*$|(SECRET|PASSWORD|PASSWD)(_|$)"
)
# A tokenizer's tokens, a dataset's columns, and where a secret is kept.
_NOT_A_SECRET = re.compile(
    r"^(OLD)?PWD$|_(DIR|PATH|FILE)$"
    r"|(^|_)(BOS|EOS|EOD|EOT|PAD|UNK|SEP|CLS|MASK|SPECIAL|STOP|START|END|IMAGE|VIDEO|AUDIO|PER"
    r"|MAX|MIN|NUM|NEW|FIRST|LAST|NEXT|CLASS|THINK|PREFIX|MIDDLE|SUFFIX)_TOKEN$"
    r"|(^|_)(JSON|TEXT|INPUT|OUTPUT|PROMPT|LABEL|CHOSEN|REJECTED|MESSAGES?|DATA|DATASET|METRIC"
    r"|ANSWER|QUESTION|RESPONSE|CONTENT|ROLE|SORT|TRUTHS?|PER|SOURCE|COLUMN|MODEL|CACHE)_KEY$"
    r"|(^|_)(FORWARD|BACKWARD|SINGLE|FIRST|SECOND|ONE|TWO)_PASS$"
)
_SHAPES = re.compile(
    r"(?<=://)(?:[^/\s:]+:(?!\d+/)\S{1,300}|[^/\s]+)(?=@)"  # user:password@host
    r"|(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}"
    r"|glpat-[\w-]{20,}|xox[a-z]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}|wandb_v1_\w{20,}"
    r"|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]+)"
    r"|(?:(?<=hooks\.slack\.com/services/)|(?<=/api/webhooks/)|(?<=/bot/v2/hook/))[\w/-]+"
    r"|(?:(?<=Bearer )|(?<=: Basic ))[\w.~+/=-]{8,}"
)
_QUERY = re.compile(r"(://(?:<fill in: [^<>]*>|[^\s?]){0,1000}+\?)(?!<fill in: )[^\s'\">]+")
_PAIR = re.compile(
    r"""(?<![\w-])([\w-]{1,80})(=["']?|["']\s*:\s*["']|: ["']?(?=\S*\d))(?!<fill in: )"""
    r"""((?<=["'])[^"']{1,300}(?=["'])|[^\s"',;&]+)"""
)
_FLAG = re.compile(r"(?<!\S)(--[\w-]{1,80})( +)(?!<fill in: |--)(\S+)")
_OPAQUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{16,}")
_NOT_VALUES = ("", "true", "false", "none", "null", "0", "1")


def is_secret(name: str, value: object = "text") -> bool:
    """Whether a variable, flag or key of this name holds a secret, and not merely a switch."""
    name = re.sub(r"[-.]|(?<=[a-z])(?=[A-Z])", "_", name.lstrip("-")).upper()
    text = str(value)
    if name == "KEY":  # An option parser's holds the name of a flag.
        return bool(re.search(r"\d", text)) and not text.startswith("-")
    named = _NAME.search(name) or (re.search("TOKEN(?!IZ|S)|KEY", name) and _OPAQUE.fullmatch(text))
    return bool(named) and not _NOT_A_SECRET.search(name) and text.lower() not in _NOT_VALUES


def without_secrets(value: Any) -> Any:
    """JSON values with a blank for each known kind of token, URL credential and secret pair."""
    if isinstance(value, dict):
        return {
            name: SECRET if is_secret(str(name), item) else without_secrets(item)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [without_secrets(item) for item in value]
    if not isinstance(value, str):
        return value
    text = _QUERY.sub(rf"\1{SECRET}", _SHAPES.sub(SECRET, value))
    for pair in (_PAIR, _FLAG):
        text = pair.sub(lambda m: m[1] + m[2] + SECRET if is_secret(m[1], m[3]) else m[0], text)
    return text
