"""Writes the tokenizer to GGUF. One that llama.cpp would tokenize differently is refused."""

import json
import re
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType
from transformers.models.qwen2 import tokenization_qwen2
from transformers.models.qwen3_5 import tokenization_qwen3_5

from toolkit.data.tokenizer import Tokenizer
from toolkit.saved.gguf.families import OTHERWISE
from toolkit.support.findings import UserError

_QWEN2 = tokenization_qwen2.PRETOKENIZE_REGEX
# llama.cpp's name for each sequence of pre-tokenizer steps.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_QWEN2,): "qwen2",
    (tokenization_qwen3_5.PRETOKENIZE_REGEX,): "qwen35",
    (_QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),): "llama-bpe",
}
_SPACE_MARKERS = (
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
)
# llama.cpp's converter makes these added tokens control tokens, even if not marked special.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<(pad|mask|2mass)>|\[@BOS@\]")


def write_vocabulary(writer: gguf.GGUFWriter, folder: Path, rows: int, bare: bool) -> str:
    """Returns the kind of tokenizer: "sentencepiece", or llama.cpp's name for its pre-tokenizer.

    `rows` is the embedding's row count, which may exceed the number of tokens.

    `bare` is for Ollama, whose Modelfile spells out the whole prompt. The file then asks for no
    BOS, EOS or leading space. It has no Jinja template, which Ollama may prefer to the Modelfile's.
    """
    tokenizer = Tokenizer.for_transformers(folder, trust_remote_code=False)
    # Given a config.json and no vocabulary, transformers makes up an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UserError("The model has no tokenizer, and GGUF needs one.", "Use --format merged.")
    backend = getattr(tokenizer, "backend_tokenizer", None)
    spec = json.loads(backend.to_str()) if backend else {}
    if spec.get("model", {}).get("type") != "BPE":
        raise _unsupported("is not a BPE")
    merges, in_pieces = spec["model"]["merges"], spec["model"]["byte_fallback"]

    known = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [known.get(index, f"[PAD{index}]") for index in range(rows)]
    types = [TokenType.NORMAL if index in known else TokenType.UNUSED for index in range(rows)]
    for index, added in tokenizer.added_tokens_decoder.items():
        if index < rows:
            is_control = added.special or _LOOKS_SPECIAL.fullmatch(added.content)
            types[index] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    _check_normalizer(spec, in_pieces)
    kind = "sentencepiece" if in_pieces else _splitter(spec)
    if in_pieces:
        _write_pieces(writer, tokens, types, merges)
        writer.add_add_space_prefix(not bare and tokenizer.tokenize("a")[0].startswith("▁"))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(kind)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _write_roles(writer, tokenizer, folder, rows)
    marked = tokenizer("a")["input_ids"]
    writer.add_add_bos_token(not bare and marked[0] == tokenizer.bos_token_id)
    writer.add_add_eos_token(not bare and marked[-1] == tokenizer.eos_token_id)
    if tokenizer.chat_template and not bare:
        writer.add_chat_template(tokenizer.get_chat_template())
    return kind


def _write_pieces(
    writer: gguf.GGUFWriter,
    tokens: list[str],
    types: list[TokenType],
    merges: list[list[str]],
) -> None:
    """SentencePiece merges by score, so score each token by the rank of its first BPE merge."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    for index, token in enumerate(tokens):
        if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            types[index] = TokenType.BYTE
        elif types[index] == TokenType.USER_DEFINED:  # Looked for in the raw text.
            tokens[index] = token.replace("▁", " ")


def _splitter(spec: dict[str, Any]) -> str:
    whole = spec["pre_tokenizer"] or {"type": "none"}
    steps = []
    for step in whole.get("pretokenizers", [whole]):
        if step.get("add_prefix_space") or step.get("individual_digits") is False:
            raise _unsupported("splits words in a way that llama.cpp has no name for")
        if step["type"] == "Split":
            steps.append(step["pattern"].get("Regex"))
        elif step.get("use_regex", True):
            steps.append(step["type"])
    if tuple(steps) not in _SPLITTERS:
        raise _unsupported("splits words in a way that the toolkit does not know")
    return _SPLITTERS[tuple(steps)]


def _check_normalizer(spec: dict[str, Any], in_pieces: bool) -> None:
    """llama.cpp only marks SentencePiece's spaces. Nearly all text is in NFC already."""
    harmless = [{"type": "NFC"}, *(_SPACE_MARKERS if in_pieces else ())]
    whole = spec["normalizer"] or {"normalizers": []}
    if any(step not in harmless for step in whole.get("normalizers", [whole])):
        raise _unsupported("normalizes its text")


def _write_roles(writer: gguf.GGUFWriter, tokenizer: Any, folder: Path, rows: int) -> None:
    """Write the special token ids. The generation config's first EOS ends turns in training."""
    path = folder / "generation_config.json"
    listed = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
    stops = [*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id]
    stops = [stop for stop in dict.fromkeys(stops) if stop is not None]
    roles = {"bos": tokenizer.bos_token_id, "pad": tokenizer.pad_token_id}
    roles |= {
        "unk": tokenizer.unk_token_id,
        **dict(zip(("eos", "eot", "eom"), stops, strict=False)),
    }
    for role, token in roles.items():
        if token is not None and 0 <= token < rows:
            getattr(writer, f"add_{role}_token_id")(token)


def _unsupported(why: str) -> UserError:
    return UserError(f"GGUF is not written for a tokenizer that {why}.", OTHERWISE, code="gguf")
