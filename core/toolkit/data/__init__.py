"""Public: reading text, records and models, tokenizing, and the order of samples. No framework."""

from toolkit.data.cache import (
    cache_entry,
    cached_file,
    cached_folder,
    content_digest,
    file_identity,
)
from toolkit.data.documents import Text
from toolkit.data.hub import HubDataset
from toolkit.data.indexed import TokenFile
from toolkit.data.model_source import ModelSource, safetensors_files
from toolkit.data.order import Blend, shuffled
from toolkit.data.record import Record
from toolkit.data.records import read_records
from toolkit.data.safetensors_writer import StoredTensor, write_shards
from toolkit.data.sources import find_blend, find_files, parse_blend
from toolkit.data.tokenizer import Tokenizer
from toolkit.data.tokenizing import cached_tokens
from toolkit.support.decoding import read_text
from toolkit.support.files import default_cache, user_path

__all__ = [
    "Blend",
    "HubDataset",
    "ModelSource",
    "Record",
    "StoredTensor",
    "Text",
    "TokenFile",
    "Tokenizer",
    "cache_entry",
    "cached_file",
    "cached_folder",
    "cached_tokens",
    "content_digest",
    "default_cache",
    "file_identity",
    "find_blend",
    "find_files",
    "parse_blend",
    "read_records",
    "read_text",
    "safetensors_files",
    "shuffled",
    "user_path",
    "write_shards",
]
