"""Public: reading text, tokenizing it once, and the order of samples. It imports no framework."""

from toolkit.data.cache import cached_tokens
from toolkit.data.documents import Text
from toolkit.data.indexed import TokenFile
from toolkit.data.order import Blend, shuffled
from toolkit.data.tokenizer import Tokenizer
from toolkit.files import user_path

__all__ = ["Blend", "Text", "TokenFile", "Tokenizer", "cached_tokens", "shuffled", "user_path"]
