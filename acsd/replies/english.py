"""English word lists and patterns for the lexical checks: politeness phrases, rephrasings and function words."""

import re


def _compile_alternatives(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


def _make_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _build_word_pattern(words: frozenset[str]) -> str:
    return rf"(?:{'|'.join(sorted(words))})\b"


CREATION_VERBS = _make_word_set("build compose create draft generate implement make produce write")
# `Can you` before one of these verbs is a request. Before `swim` or `browse` it is a question.
TASK_VERBS = CREATION_VERBS | _make_word_set(
    """add adjust alter analyse analyze answer apply calculate change check choose clarify classify clean compare
    compute convert copy correct count debug define delete describe design detect determine display document draw edit
    estimate evaluate explain extract fetch find fix format get give help identify improve insert install list locate
    merge modify move name open optimise optimize outline parse plan print provide recommend refactor remove rename
    repair replace resolve return reverse review rewrite run select set shorten show simplify solve sort split start
    stop suggest summarise summarize teach tell test translate turn update validate verify"""
)
QUESTION_WORDS = _make_word_set("what which who whom whose when where why how")
AUXILIARIES = _make_word_set(
    "am is are was were be been being do does did have has had can could may might must shall should will would"
)
PREPOSITIONS = _make_word_set(
    """about above across after against along among around as at before behind below beside between beyond by
    despite down during except for from in inside into like near of off on onto out outside over past per since than
    through to toward towards under unlike until up upon versus via vs with within without"""
)
# Embeddings are nearly insensitive to these words, so they are never treated as replaceable.
FUNCTION_WORDS = (
    QUESTION_WORDS
    | AUXILIARIES
    | PREPOSITIONS
    | _make_word_set(
        """the and or nor but so if unless because while although then else not no never none nothing nobody neither
        either all any some each every both few many much more most less least several only just also even again still
        always often sometimes usually almost i me my mine we us our you your he him his she her it its they them their
        this that these those here there now today tomorrow yesterday first last next previous same other left right
        zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
        eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand million billion
        trillion dozen half once twice second third fourth fifth sixth seventh eighth ninth tenth"""
    )
)
# A message that starts with one of these is a request in English, the only language that the models support.
REQUEST_START_WORDS = TASK_VERBS | QUESTION_WORDS | (AUXILIARIES - {"am", "was", "will", "do", "had"})

GREETING = _compile_alternatives(r"(?:hi|hello|hey|ok|okay|(?:a )?quick question)(?: there)?[,.!:] +")
POLITE_PREFIX = _compile_alternatives(
    r"(?:please|pls|kindly),? +",
    rf"(?:can|could|would|will) you +(?=please|kindly|{_build_word_pattern(TASK_VERBS)})",
    r"i(?:['\u2019]d like| would like| want| need) (?:you to +|to know +(?=wh|how\b))",
    r"(?:do you know|tell me|i wonder|i was wondering)(?:[,:] +(?=wh|how\b)| +(?=wh\w+(?: is|'s) the |how (?:to|do) ))",
)
POLITE_SUFFIX = _compile_alternatives(
    r"(?:(?:,|(?P<stop>[.?!])) +(?:please|(?:many thanks|thanks|thank you)(?: in advance)?)| please)(?P<end>[.?!]?)$"
)

# `In Go, read a file` equals `read a file in Go`, unless the moved phrase could attach to only part of the clause.
FRONTED_PHRASE = _compile_alternatives(
    r"(?P<phrase>(?:in|on|with|without|using|for|if|unless|after|before|given) [^,]+), (?P<clause>[^,]+)"
)
COMPOUND_CLAUSE = _compile_alternatives(
    r"\b(?:and|or|but|not|never|no|only|if|unless|when|that|which|who|then)\b|n['\u2019]t\b|[.?!;] "
)

_QUERY_VERB, _SUBJECT, _IN_PHRASE = r"(?:explain|tell me)", r"((?:\S+ ){0,3}\S+)", r"( in \S+)?$"
# (pattern, canonical form) pairs, applied in order to the start of a message.
REPHRASINGS = (
    (_compile_alternatives(r"(?:give|show) me (?=an? |some |\d)"), "give me "),
    (_compile_alternatives(r"(show|explain) (?:to )?me "), r"\1 "),
    (_compile_alternatives(r"how (?:do|can|would) (?:i|one) ", r"(?:explain |show )?how to "), "how do I "),
    (_compile_alternatives(r"what is the (?:way|procedure) to "), "how do I "),
    (_compile_alternatives(r"((?:\w+ )?(?:am|can|could|do|may|should|would)) i "), r"\1 I "),
    (_compile_alternatives(r"tell me (?=the (?:\w+ ){1,2}(?:of|for|between) )"), "what is "),
    (_compile_alternatives(r"what is the meaning of (\S+)$"), r"what does \1 mean"),
    (_compile_alternatives(rf"{_QUERY_VERB} what {_SUBJECT} does{_IN_PHRASE}"), r"what does \1 do\2"),
    (_compile_alternatives(rf"{_QUERY_VERB} what {_SUBJECT} (is|are){_IN_PHRASE}"), r"what \2 \1\3"),
    (_compile_alternatives(rf"{_QUERY_VERB} how {_SUBJECT} works{_IN_PHRASE}"), r"how does \1 work\2"),
    (_compile_alternatives(r"(.+) to (\S+) from (\S+)$"), r"\1 from \3 to \2"),
    (_compile_alternatives(rf"({_build_word_pattern(CREATION_VERBS)}) me (?=an? )"), r"\1 "),
    (_compile_alternatives(r"(turn|switch|shut) ((?:(?!and |or |with )[\w-]+ ){1,4})(on|off|down)$"), r"\1 \3 \2"),
    (_compile_alternatives(r"(what (?:is|are)) ([\w-]+)['\u2019]s ((?:(?!\w\w )[a-z]+ )?[a-z]+)$"), r"\1 the \3 of \2"),
    # `a function that sorts` and `a function to sort`
    (
        _compile_alternatives(
            rf"({_build_word_pattern(CREATION_VERBS)} an? (?:\S+ )??"
            r"(?:command|function|method|program|query|regex|rule|script))"
            r" (?:that|which) (?!is |has |does )(?:([a-z]+(?:ch|sh|ss|x))es|([a-z]+)s) "
        ),
        r"\1 to \2\3 ",
    ),
)
CONTRACTIONS = (
    (_compile_alternatives(r"can't|cannot"), "can not"),
    (_compile_alternatives(r"won't"), "will not"),
    (_compile_alternatives(r"(do|does|did|is|are|was|were|has|have|had|could|would|should)n't"), r"\1 not"),
    (_compile_alternatives(r"(what|who|where|when|why|how|it|that|there)'s"), r"\1 is"),
    (_compile_alternatives(r"(what|you|we|they)'re"), r"\1 are"),
    (_compile_alternatives(r"(i|you|we|they)'ve"), r"\1 have"),
    (_compile_alternatives(r"(i)'m"), r"\1 am"),
)

# A request that contains one of these may refer to its own wording.
METALINGUISTIC_TERMS = _compile_alternatives(
    r"\b(?:translat|spell|pronounc|repeat|echo|rewrit|rephras|paraphras|proofread|rhym|grammar|grammatical|punctuat"
    r"|capitali|uppercase|lowercase|verbatim|syllable|synonym|antonym|anagram|palindrom|plural|titled|entitled)",
    r"\b(?:say|says|saying|words?|letters|vowels|characters|phrases?|sentences?|(?:reply|respond|answer) with)\b",
)
# If a message contains one of these, any of its words may be an identifier.
NAMING_WORDS = _make_word_set(
    "called named labelled labeled rename replace grep search mean means meaning define difference"
)
# A word adjacent to one of these may be an identifier, as in `the remove method`.
IDENTIFIER_NOUNS = _make_word_set(
    """argument attribute branch bucket button class column command database directory do endpoint field file flag
    folder function git key keyword label library method module operator option package parameter property service
    setting statement string table tag type user value variable"""
)

ARTICLES = {"a": "a", "an": "a", "the": "the"}
ARTICLE_SENSITIVE_WORDS = _make_word_set("few little number most")
# Interchangeable function words. The models must still confirm the match.
EQUIVALENTS = (
    _make_word_set("what which"),
    _make_word_set("that which"),
    _make_word_set("if whether"),
    _make_word_set("to into"),
)
# Affixes whose removal gives the common stem of `encode` and `decode`, or of `file` and `files`.
PREFIXES = re.compile(
    r"^(?:anti|a[bd]?|con?|de|dis|down|en|ex|hyper|hypo|i[mn]|max|min|non|out|over|post|pre|re|sub|un|up)"
)
SUFFIXES = re.compile(r"(?:e?s|e?d|ing|e?r|e?st|ly|e|y|ies|ied|less|ful)$")
