"""Semantic matching of a query against stored ones.

The embedder selects candidates, and the lexical checks and the verifier accept or reject each one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from acsd.config.replies import SemanticSettings
from acsd.errors import UserError
from acsd.replies import lexical_checks
from acsd.replies.lexical_checks import NormalizedMessage
from acsd.replies.models import Embedder, Verifier, find_nearest

MAX_CANDIDATES = 32
MAX_VERIFIED_CANDIDATES = 3


class EmbeddedQuery(NamedTuple):
    """A normalized message with its embedding."""

    message: NormalizedMessage
    vector: bytes
    group: str  # only queries in the same group can match or have comparable vectors


class SemanticMatcher:
    """Finds the stored query that is equivalent to a new one."""

    def __init__(self, settings: SemanticSettings, config_directory: Path, converted_directory: Path) -> None:
        """Load both models, downloading missing files, and run each once to check that it has the right type.

        Raise UserError if a model cannot be loaded, or ImportError without the `semantic` extra.
        """
        with _resolve_model_source("embedder", settings.embedder, config_directory) as source:
            self._embedder = Embedder(source)
            self._embedder.embed_text("A first run shows whether a model is of the right kind.")
        with _resolve_model_source("verifier", settings.verifier, config_directory) as source:
            self._verifier = Verifier(source, converted_directory)
            self._verifier.score_entailment("It runs.", "It works.")

    def embed_query(self, message: str) -> EmbeddedQuery | None:
        """Normalize and embed `message`. Return None if it is eligible only for the exact tier."""
        if (normalized := lexical_checks.normalize_message(message)) and (
            vector := self._embedder.embed_text(normalized.text)
        ):
            return EmbeddedQuery(normalized, vector, f"{self._embedder.fingerprint} {normalized.literals}")
        return None

    def find_match(
        self, query: EmbeddedQuery, stored_queries: Sequence[tuple[str, bytes]], settings: SemanticSettings
    ) -> int | None:
        """Return the index of the (message, vector) pair in `stored_queries` that matches `query`, or None."""
        candidates = find_nearest(query.vector, [vector for _, vector in stored_queries], settings.threshold)[
            :MAX_CANDIDATES
        ]
        checked = (
            (index, pairs)
            for index in candidates
            if (stored_message := lexical_checks.normalize_message(stored_queries[index][0]))
            and (pairs := lexical_checks.list_pairs_to_verify(query.message, stored_message))
        )
        verified = (
            index for index, pairs in islice(checked, MAX_VERIFIED_CANDIDATES) if self._verify_pairs(pairs, settings)
        )
        return next(verified, None)

    def _verify_pairs(self, pairs: list[tuple[str, str]], settings: SemanticSettings) -> bool:
        """Return whether all `pairs` have mutual entailment, and those after the first also have similar embeddings."""
        for context_pair in pairs[1:]:
            first, second = map(self._embedder.embed_text, context_pair)
            if not (first and second and find_nearest(first, [second], settings.threshold)):
                return False
        return all(
            premise == hypothesis or self._verifier.score_entailment(premise, hypothesis) >= settings.verifier_threshold
            for pair in pairs
            for premise, hypothesis in (pair, pair[::-1])
        )


@contextmanager
def _resolve_model_source(setting: str, name: str, config_directory: Path) -> Iterator[str | Path]:
    """Yield `name` as a directory or a Hub repository name, and convert errors in the block to UserError."""
    try:
        directory = config_directory / Path(name).expanduser()
        yield directory if directory.is_dir() or name.startswith((".", "~")) or Path(name).is_absolute() else name
    except ImportError:
        raise
    except Exception as error:  # huggingface_hub, tokenizers and onnxruntime have no common exception type
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"cannot load {name}: {cause}. Set cache.semantic.{setting} to a Hugging Face model name or a directory."
        ) from None
