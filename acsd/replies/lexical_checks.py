"""Lexical checks that two messages must pass before the models compare them.

The models are insensitive to case, digits, symbols, word order and function words, so those are compared here. The
differences left to the models are omitted articles and at most one replaced content word.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

from acsd.replies import english

MAX_MESSAGE_CHARS = 400
CONTEXT_WINDOW_TERMS = 3  # on each side of a replaced word

_QUOTED = r"""`[^`]*`|"[^"]*"|“[^”]*”|\u2018[^\u2019]*\u2019|(?<!\w)'[^']*'(?!\w)"""
# Text after a colon, line break, tab or unmatched quotation mark is the payload, which must match exactly.
_PHRASING = re.compile(rf"""(?:{_QUOTED}|:(?=\S)|[^:\n\t`"“])*+""")
_TOKEN = re.compile(rf"(?:{_QUOTED}|[^ ,]|,(?! ))+|,")
_FINAL_PUNCTUATION = re.compile(r"""(?<=[^\W_]|[`"'”])[.?]$|(?<=[a-z]{3})!$""")
_CONTENT_WORD = re.compile(r"[a-z]{3,}")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Term(NamedTuple):
    """A word with its preceding article, if any."""

    word: str
    article: str = ""


@dataclass(frozen=True)
class NormalizedMessage:
    """A message in canonical phrasing, split into terms and a literal payload."""

    text: str  # the canonical text, which is the input to the models
    terms: tuple[Term, ...]
    payload: str
    is_verbatim: bool  # every word must match exactly

    @property
    def literals(self) -> str:
        """A string that is equal for any two messages that can match."""
        literal_words = [
            None if word.isascii() and word.isalpha() and word.islower() else word for word, _ in self.terms
        ]
        return repr((literal_words, self.payload))


def normalize_message(message: str) -> NormalizedMessage | None:
    """Return the canonical form of `message`.

    Return None if it exceeds MAX_MESSAGE_CHARS, contains a surrogate or has no words.
    """
    if len(message) > MAX_MESSAGE_CHARS or _SURROGATE.search(message):
        return None
    text, is_request = _strip_polite_prefix(message.strip())
    payload_start = phrasing.end() if (phrasing := _PHRASING.match(text)) else 0
    text, payload = text[:payload_start], text[payload_start:]
    is_verbatim = not (payload or re.search(_QUOTED, text)) and english.METALINGUISTIC_TERMS.search(text) is not None
    if not (payload or is_verbatim):
        text = english.POLITE_SUFFIX.sub(lambda suffix: suffix["stop"] or suffix["end"], text)
    unpunctuated = text if payload else _FINAL_PUNCTUATION.sub("", text)
    words = _TOKEN.findall(unpunctuated) if is_verbatim else _normalize_words(unpunctuated)
    if not words:
        return None
    if (
        words[0].istitle()
        and words[0] != "I"
        and (words[0].lower() in english.REQUEST_START_WORDS or _is_sentence_start(words))
    ):
        words[0] = words[0].lower()
    is_question = words[0] in english.QUESTION_WORDS or words[0] in english.AUXILIARIES
    # Only the question mark distinguishes `The build is red?` from a statement.
    question_mark = ["?"] if text.endswith("?") and unpunctuated != text and not (is_question or is_request) else []
    normalized = _join_words(words) + (payload or ("?" if is_question or question_mark else "."))
    terms = tuple(map(Term, words + question_mark)) if is_verbatim else _build_terms(words + question_mark)
    return NormalizedMessage(normalized[0].upper() + normalized[1:], terms, payload, is_verbatim)


def list_pairs_to_verify(first: NormalizedMessage, second: NormalizedMessage) -> list[tuple[str, str]] | None:
    """Return the text pairs that the models must confirm as equivalent, or None if a lexical check fails."""
    if first.literals != second.literals:
        return None
    context_pairs: list[tuple[str, str]] = []
    for index, (first_term, second_term) in enumerate(zip(first.terms, second.terms, strict=True)):
        if first_term != second_term and (
            first.is_verbatim or second.is_verbatim or not _has_compatible_articles(first_term, second_term)
        ):
            return None
        if first_term.word != second_term.word and not any(
            {first_term.word, second_term.word} <= group for group in english.EQUIVALENTS
        ):
            is_replaceable = _is_replaceable(first, index) and _is_replaceable(second, index)
            if context_pairs or not is_replaceable or _has_common_stem(first_term.word, second_term.word):
                return None
            # One word barely changes the scores of a long text, so its context window is verified separately.
            context_pairs.append((_extract_context_window(first, index), _extract_context_window(second, index)))
    return [(first.text, second.text), *context_pairs]


def _strip_polite_prefix(text: str) -> tuple[str, bool]:
    """Return `text` without its greeting and polite prefixes, and whether a prefix marked it as a request."""
    text, is_request = text[greeting.end() :] if (greeting := english.GREETING.match(text)) else text, False
    while match := english.POLITE_PREFIX.match(text):
        text, is_request = text[match.end() :], True
    return text, is_request


def _normalize_words(text: str) -> list[str]:
    text = _join_words([word for token in _TOKEN.findall(text) for word in _expand_contraction(token)])
    if (fronted := english.FRONTED_PHRASE.fullmatch(text)) and not english.COMPOUND_CLAUSE.search(fronted["clause"]):
        clause = _strip_polite_prefix(fronted["clause"])[0]
        if clause.partition(" ")[0].lower() in english.REQUEST_START_WORDS:
            text = f"{clause} {text[0].lower()}{fronted['phrase'][1:]}"
    for pattern, canonical in english.REPHRASINGS:
        if match := pattern.match(text):
            text = match.expand(canonical) + text[match.end() :]
    return _TOKEN.findall(text)


def _expand_contraction(token: str) -> list[str]:
    for pattern, expansion in english.CONTRACTIONS:
        if contraction := pattern.fullmatch(token.replace("\u2019", "'")):
            return contraction.expand(expansion).split()
    return [token]


def _join_words(words: list[str]) -> str:
    return "".join(word if word == "," else f" {word}" for word in words).lstrip()


def _is_sentence_start(words: list[str]) -> bool:
    """Return whether the first word is capitalized as a sentence start, not as an identifier as in `Total = 1`."""
    return len(words) > 1 and words[0].isalpha() and words[1].isalpha()


def _is_content_word(word: str) -> bool:
    return _CONTENT_WORD.fullmatch(word) is not None and word not in english.FUNCTION_WORDS


def _build_terms(words: list[str]) -> tuple[Term, ...]:
    """Attach each article to the following word, except where `a` may be an identifier, as in `a and b`."""
    terms: list[Term] = []
    for word in words:
        previous = terms[-1] if terms else Term("")
        if (
            previous.word in english.ARTICLES
            and not previous.article
            and (previous.word == "the" or _is_content_word(word))
        ):
            terms[-1] = Term(word, english.ARTICLES[previous.word])
        else:
            terms.append(Term(word))
    return tuple(terms)


def _has_compatible_articles(first: Term, second: Term) -> bool:
    """Return whether the articles are equal, or one is safely omitted. `a branch` does not match `the branch`."""
    return first.article == second.article or not (
        (first.article and second.article) or first.word in english.ARTICLE_SENSITIVE_WORDS
    )


def _is_replaceable(message: NormalizedMessage, index: int) -> bool:
    """Return whether the word at `index` may be replaced: a content word that is not repeated or an identifier."""
    words = [term.word for term in message.terms]
    word = words[index]
    if not _is_content_word(word) or words[0] not in english.REQUEST_START_WORDS or words.count(word) > 1:
        return False
    is_main_verb = index == 0 or words[:index] == ["how", "do", "I"]
    neighbors = words[max(0, index - 1) : index + 2]
    may_be_identifier = english.NAMING_WORDS.intersection(words) or (
        english.IDENTIFIER_NOUNS.intersection(neighbors) - {word} and not word.endswith("est")
    )
    return is_main_verb or not may_be_identifier


def _has_common_stem(first: str, second: str) -> bool:
    """Return whether the words share a stem. The models confuse inflections and antonyms of one stem."""

    def get_stems(word: str) -> set[str]:
        return {english.SUFFIXES.sub("", word), english.PREFIXES.sub("", word)}

    return first in second or second in first or not get_stems(first).isdisjoint(get_stems(second))


def _extract_context_window(message: NormalizedMessage, index: int) -> str:
    window_terms = message.terms[max(0, index - CONTEXT_WINDOW_TERMS) : index + CONTEXT_WINDOW_TERMS + 1]
    return _join_words([word for term in window_terms for word in (term.article, term.word) if word])
