"""Convert search text to FTS5 expressions. Every term is quoted, so none is parsed as an operator."""

import re
from dataclasses import dataclass

from acsd.errors import UserError
from acsd.recall.passages import UNSPACED_SCRIPTS, sanitize_text, split_unspaced_scripts

MAX_QUERY_CHARS = 1000
MAX_KEYWORDS = 32

_TERM = re.compile(r'"([^"]*)"|(\S+)')
_PREFIX = re.compile(r"[^\W_]{3}\*$")  # a shorter prefix would match half of the index
_KEYWORD = re.compile(rf"([{UNSPACED_SCRIPTS}]{{2,}})|[^\W{UNSPACED_SCRIPTS}]+(?:[./-][^\W{UNSPACED_SCRIPTS}]+)*")
_IDENTIFIER = re.compile(r"[_./\d]|[a-z][A-Z]")
_PARTICLES = re.compile("[的是了吗呢吧哪个这那我你他们在和请什么のはをにがと]")
_STOP_WORD = re.compile(
    "about|after|again|ahead|all|also|and|any|are|back|been|before|but|can|continue|could|did|does|doing|done|don"
    "|earlier|fine|for|from|get|good|great|had|has|have|here|how|into|its|just|keep|know|let|like|look|make|more"
    "|need|next|not|now|okay|one|only|our|out|please|remember|remind|said|say|see|should|some|still|sure|tell|than"
    "|thanks?|that|the|their|them|then|there|these|they|think|this|those|too|try|use|want|was|well|were|what|when"
    "|where|which|who|why|will|with|would|yes|you|your"
)


@dataclass(frozen=True)
class Query:
    """Two FTS5 expressions for the same terms."""

    all_terms: str
    phrase: str  # matches only if the terms are adjacent and in order


def parse_query(text: str) -> Query:
    """Parse words, "phrases" and prefixes* from `text`. Raise UserError if it is too long or has no word."""
    if len(text) > MAX_QUERY_CHARS:
        raise UserError(f"the query has {len(text)} characters; the limit is {MAX_QUERY_CHARS}")
    terms = [phrase or word for phrase, word in _TERM.findall(sanitize_text(text))]
    quoted = [_quote_term(term) + "*" * bool(_PREFIX.search(term)) for term in terms if any(map(str.isalnum, term))]
    if not quoted:
        raise UserError("the query must contain at least one word; `acsd recall ID --grep` finds punctuation")
    return Query(" AND ".join(quoted), " + ".join(quoted))


def extract_keywords(user_text: str) -> dict[str, float]:
    """Return the quoted search terms in `user_text` with their weights: 2 for an identifier, otherwise 1."""
    weights: dict[str, float] = {}
    for match in _KEYWORD.finditer(_PARTICLES.sub(" ", sanitize_text(user_text))):
        if run := match[1]:
            weights |= {_quote_term(run[start : start + 2]): 1 for start in range(len(run) - 1)}
        elif len(word := match[0]) > 2 and not _STOP_WORD.fullmatch(word.lower()):
            weights[_quote_term(word.lower())] = 2 if _IDENTIFIER.search(word) else 1
    return dict(sorted(weights.items(), key=lambda item: -item[1])[:MAX_KEYWORDS])


def _quote_term(term: str) -> str:
    return '"' + split_unspaced_scripts(term).replace('"', " ") + '"'
