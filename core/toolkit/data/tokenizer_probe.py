"""Converts a tokenizer with transformers. It runs in a subprocess, through `run_probe`."""

from pathlib import Path
from tempfile import TemporaryDirectory


def tokenizer_files(name: str) -> dict[str, str]:
    """A tokenizer in any format that transformers reads, as transformers saves it."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Given a model's config.json and no vocabulary, transformers makes up an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no vocabulary")
    with TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        saved = [path for path in Path(folder).iterdir() if path.suffix in (".json", ".jinja")]
        return {path.name: path.read_text(encoding="utf-8") for path in saved}
