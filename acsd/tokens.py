"""Token counts from the o200k_base vocabulary, which ships in the package so that acsd works offline."""

import gzip
import hashlib
from binascii import a2b_base64
from functools import cache
from io import BytesIO
from threading import Lock
from typing import TYPE_CHECKING

from acsd.errors import UserError
from acsd.lru import Lru
from acsd.resources import get_resource_path

if TYPE_CHECKING:
    import tiktoken

VOCABULARY_SHA256 = "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"
# tiktoken panics on a megabyte of spaces. Slicing avoids that, and changes a count by about 0.03%.
SLICE_CHARS = 16_384
COUNT_CACHE_SIZE = 16_384
# An estimate tokenizes SAMPLE_CHARS of every SAMPLE_PERIOD_CHARS.
SAMPLE_CHARS, SAMPLE_PERIOD_CHARS = 96, 768
# The tokens that cutting a sample out of its text adds, on average.
SAMPLE_BOUNDARY_TOKENS = 0.7

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_SPLIT_PATTERNS = (
    f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_WORD_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
_load_lock = Lock()
_count_cache: Lru[tuple[int, int], int] = Lru(COUNT_CACHE_SIZE)


@cache
def _load_encoding() -> "tiktoken.Encoding":
    import tiktoken

    path = get_resource_path("data/o200k_base.tiktoken.gz")
    vocabulary = BytesIO(gzip.decompress(path.read_bytes()))
    if hashlib.sha256(vocabulary.getvalue()).hexdigest() != VOCABULARY_SHA256:
        raise UserError(f"{path} is corrupt (SHA-256 mismatch); reinstall acsd")
    # Each line is a token and its rank, and the ranks count up from zero.
    with vocabulary:
        ranks = {a2b_base64(line.partition(b" ")[0]): rank for rank, line in enumerate(vocabulary)}
    pattern = "|".join(_SPLIT_PATTERNS)
    encoding = tiktoken.Encoding("o200k_base", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    ranks.clear()  # frees about 30 MB; the tokenizer has its own copy, and `encoding` needs this one only for pickling
    return encoding


def get_encoding() -> "tiktoken.Encoding":
    """Return the tokenizer, loading it on first use. Raise UserError if the vocabulary file is corrupt."""
    with _load_lock:
        return _load_encoding()


def count_tokens(text: str) -> int:
    total = 0
    for start in range(0, len(text), SLICE_CHARS):
        total += _count_slice(text[start : start + SLICE_CHARS])
    return total


def estimate_tokens(text: str) -> int:
    """Estimate `count_tokens(text)` from evenly spaced samples. A short text is counted exactly."""
    sample_count = len(text) // SAMPLE_PERIOD_CHARS
    if not sample_count:
        return count_tokens(text)
    period = len(text) / sample_count
    starts = (int((index + 0.5) * period) - SAMPLE_CHARS // 2 for index in range(sample_count))
    sample = "".join([text[start : start + SAMPLE_CHARS] for start in starts])
    sample_tokens = max(1.0, count_tokens(sample) - SAMPLE_BOUNDARY_TOKENS * sample_count)
    return round(sample_tokens * len(text) / len(sample))


def _count_slice(text: str) -> int:
    """Count tokens with a cache, because agents reread files, and forks and sub-agents copy whole histories."""
    key = hash(text), len(text)
    if (tokens := _count_cache.get(key)) is None:
        _count_cache.put(key, tokens := len(get_encoding().encode_ordinary(text)))
    return tokens
