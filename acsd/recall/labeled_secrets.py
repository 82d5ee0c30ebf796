"""Find the secrets that have no format of their own, by the label before them: `password`, `token` and so on.

A rule is a label, which is searched for in the lowercased text, and the patterns that are tried where it ends.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache

_QUOTE = r"""(?:\\?["'`])"""
_SPACE = r"[ \t]{0,40}"
_ASSIGN = r"(?::{1,2}=|[?+]=|=>|<-|->|\uff1a|[:=](?![:=]))"
_ASSIGNMENT = rf"{_QUOTE}?(?:\]|\*\*)?{_SPACE}{_ASSIGN}(?:\*\*)?{_SPACE}"
_BEFORE_STRING = rf"(?:(?:new )?[\w.]{{1,40}}\(|[brfu@])?(?={_QUOTE})"

# What stands between a label and its value, in the syntaxes where that is unambiguous.
_SEPARATORS = (
    _ASSIGNMENT,
    rf"{_ASSIGNMENT}(?:[|>][+-]?)?\r?\n[ \t]{{1,40}}(?=[^\s:]{{1,500}}(?:\r?\n|$))",  # a YAML value on the next line
    rf"(?:{_QUOTE}|:[\w .\[\]<>|?&]{{1,40}}?| string|\[\d*\])?{_SPACE}[=:]{_SPACE}{_BEFORE_STRING}",  # with a type
    rf"(?:{_QUOTE}(?:\)?,|\s)|\(|[ \t]){_SPACE}(?={_QUOTE})",  # define('PASSWORD', '...'), setPassword("...")
    r"(?: [^<>\n]{0,80})?>\s{0,40}(?:<!\[CDATA\[)?(?=[^<>]{1,500}(?:\]\]>)?</)",  # an XML element
    r"</\w{1,20}>\s{0,80}<(?:value|string)>",  # a property list
    rf"{_QUOTE}?[,;]?(?:\s|\\n){{1,80}}(?:type=\S{{1,20}} )?{_QUOTE}?\w{{0,12}}value{_ASSIGNMENT}",  # name, then value
    rf"{_QUOTE},{_QUOTE}\w{{0,12}}value{_ASSIGNMENT}",
)

_QUOTED = r"""(?<=["'`])[^\n"'`]{4,}+(?=["'`])"""
_CODE = r"[(\[{<|>](?![\w!-&*-/@]{0,80}\d)|\$[({]|[a-z_.]{1,80}[(\[]|(?:await|async|none|null|string)\b"
_UNQUOTED = rf"""(?!{_CODE})(?:(?!</)[^\s"'`]){{4,}}"""
_ANY_VALUE = f"{_QUOTED}|{_UNQUOTED}"
# Source code has many tokens and keys that are not secrets, so for those labels the value must look random.
_RANDOM = r"(?=[\w+/.~:-]{0,200}\d)[\w+/.~:-]{12,}=*"
# Unlike a word, a number or a path, it has a letter and a digit, and no dot or slash before its end.
_PASSWORD_LIKE = r"""(?=[^\s"'`./]{0,80}\d)(?=[^\s"'`./]{0,80}[a-z])[^\s"'`./(]{6,}+(?!\(|[./]\w)"""
# Unlike an identifier or a hash, it has both cases and several groups of digits.
_GENERATED = r"(?-i:(?=\w{0,80}[A-Z])(?=\w{0,80}[a-z])(?=[^\W_]{0,80}\d[A-Za-z]{1,80}\d))[\w+/~!@#$%^&*-]{8,}=*"

_NEARBY = rf"[\s\S]{{0,60}}?(?<!\w)(?P<secret>{_GENERATED})"
_LABEL_SUFFIX = r"[\w.-]{1,24}"  # as in PASSWORD_PROD
_LATER_ARGUMENT = r"[^\n|;]{0,200}? "


def _build_value_patterns(value: str, separators: Iterable[str] = _SEPARATORS) -> list[str]:
    return [rf"{separator}{_QUOTE}?(?P<secret>{value})" for separator in separators]


_PASSWORD_PATTERNS = [
    *_build_value_patterns(_ANY_VALUE),
    *_build_value_patterns(_PASSWORD_LIKE, [_LABEL_SUFFIX + _ASSIGNMENT, r"[ \t|]{1,40}", r" (?:is|was|to|as):? "]),
    _NEARBY,
]
_ARGUMENT_PATTERNS = _build_value_patterns(rf"(?!-)(?:{_ANY_VALUE})", [r"[ \t=]{1,40}"])
_NAMED_SECRET = r"(?:password|passwd|pass|pwd|secret|token|api[_-]?key|secret[_-]?key)"

_RULES = {
    r"pass(?:word|wd|phrase|code|(?<=[_.-]pass)(?![a-z]))": _PASSWORD_PATTERNS,
    # Not the "PASS: name" of a test runner, and not the noun in a sentence.
    r"pass(?![a-z])(?<![a-z] pass)(?<!bypass)(?! [`-])": [
        *(rf"(?-i:(?!(?<=PASS)[: ])){pattern}" for pattern in _build_value_patterns(_ANY_VALUE)),
    ],
    r"p(?:ass|wd?)(?![a-z])": [
        *_build_value_patterns(_GENERATED, [r"\W{1,10}"]),
        *_build_value_patterns(_PASSWORD_LIKE, [rf"(?-i:(?<!PASS)){_ASSIGNMENT}"]),
    ],
    r"pw(?:d|(?<![a-z]pw))(?![a-z])": _build_value_patterns(rf"(?![/~]|[a-z]:\\)(?:{_ANY_VALUE})"),  # not a directory
    r"secret(?:[_ -]?(?:access[_ -]?)?key(?:_base)?)?": _PASSWORD_PATTERNS,
    r"key(?:(?<=api[_ .-]key)|(?<=apikey))": _PASSWORD_PATTERNS,
    r"token(?:(?<=access.token)|(?<=accesstoken)|(?<=auth.token)|(?<=authtoken)|(?<=api.token))": _PASSWORD_PATTERNS,
    r"密[码碼钥]": [*_PASSWORD_PATTERNS, r"[是为為] ?(?P<secret>[!-~]{4,})"],
    r"token(?!s|iz)": [*_build_value_patterns(_RANDOM), _NEARBY],
    r"key": [*_build_value_patterns(_RANDOM), *_build_value_patterns(_GENERATED, [r"(?:-data)?\W{1,10}"])],
    r"auth(?![a-z])": _build_value_patterns(_RANDOM),
    r"credentials?": [*_build_value_patterns(_RANDOM), _NEARBY],
    r"psk": _build_value_patterns(_ANY_VALUE, [_ASSIGNMENT]),
    r"sig(?:nature)?=": [f"(?P<secret>{_RANDOM})"],
    r"bearer ": [f"(?P<secret>{_RANDOM})"],
    r"authorization": [rf"{_ASSIGNMENT}{_QUOTE}?(?:(?:basic|bearer|token) )?(?P<secret>[\w+/.~-]{{12,}}=*)"],
    r"cookie: ": [r"(?P<secret>[^\s=]{1,100}=[^\n]+)"],
    # Statements and command lines, in which a space separates the value.
    rf"--(?:[a-z]{{1,20}}-){{0,2}}{_NAMED_SECRET}": _ARGUMENT_PATTERNS,
    rf"env \w{{0,40}}{_NAMED_SECRET}": _ARGUMENT_PATTERNS,
    r"login \S{1,100}\s{1,40}password": _ARGUMENT_PATTERNS,
    r"requirepass": _ARGUMENT_PATTERNS,
    r"identified (?:with \w{1,40} )?by": _build_value_patterns(_QUOTED, [" "]),
    r"curl ": _build_value_patterns(
        r"[^\s\"']+", [rf"(?:{_LATER_ARGUMENT})?(?:-u|--user|--proxy-user)[ =]?{_QUOTE}?[^\s:]{{0,80}}:"]
    ),
    r"mysql[a-z]{0,8} ": _build_value_patterns(_ANY_VALUE, [rf"(?:{_LATER_ARGUMENT})?(?-i:-p)"]),
    r"sshpass ": _build_value_patterns(_ANY_VALUE, ["-p ?"]),
    r"login ": _build_value_patterns(_ANY_VALUE, [rf"(?:{_LATER_ARGUMENT})?-p "]),
    r"redis-cli ": _build_value_patterns(_ANY_VALUE, [rf"(?:{_LATER_ARGUMENT})?-a "]),
}


def find_labeled_secrets(text: str) -> Iterator[tuple[int, int]]:
    """Yield the span of each labeled secret in `text`. Spans may overlap."""
    lowered = text.replace("İ", "I").lower()  # the only letter whose lowercase form is longer
    for label, patterns in _compile_rules():
        secret_span = (0, 0)
        for label_match in label.finditer(lowered):
            if secret_span[0] <= label_match.end() < secret_span[1]:
                continue  # scanning a secret again from each label inside it would take quadratic time
            for pattern in patterns:
                if match := pattern.match(text, label_match.end()):
                    secret_span = max(secret_span, match.span("secret"), key=lambda span: span[1])
                    yield match.span("secret")


@cache
def _compile_rules() -> list[tuple[re.Pattern[str], list[re.Pattern[str]]]]:
    """Compile on first use, since that takes longer than most commands do."""
    return [
        (re.compile(label), [re.compile(pattern, re.IGNORECASE) for pattern in patterns])
        for label, patterns in _RULES.items()
    ]
