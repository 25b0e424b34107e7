"""Public: reading text, records and models, tokenizing, and the order of samples. No framework."""

from toolkit.data.blends import parse_blend
from toolkit.data.cache import cached_tokens
from toolkit.data.documents import Text
from toolkit.data.hub import HubDataset
from toolkit.data.indexed import TokenFile
from toolkit.data.model_source import ModelSource, safetensors_files
from toolkit.data.order import Blend, shuffled
from toolkit.data.record import Record
from toolkit.data.records import read_records
from toolkit.data.tokenizer import Tokenizer
from toolkit.files import default_cache, user_path

__all__ = [
    "Blend",
    "HubDataset",
    "ModelSource",
    "Record",
    "Text",
    "TokenFile",
    "Tokenizer",
    "cached_tokens",
    "default_cache",
    "parse_blend",
    "read_records",
    "safetensors_files",
    "shuffled",
    "user_path",
]
