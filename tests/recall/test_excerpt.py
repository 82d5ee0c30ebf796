import json

import pytest

from acsd.errors import UserError
from acsd.recall.excerpt import render_entry, select_lines
from acsd.shaping.entry import Entry, Role, ToolCall

TEXT = "one\r\nTwo\x0c.*\nthree\ntwo again"


@pytest.mark.parametrize(
    ("lines", "grep", "expected"),
    [
        ("1:2", "", "one\r\nTwo\x0c.*\n"),
        ("3:", "", "three\ntwo again"),
        (":1", "", "one\r\n"),
        ("3", "", "three\n"),
        ("4-999", "", "two again"),
        ("", "TWO", "2:Two\x0c.*\n4:two again\n"),
        ("", ".*", "2:Two\x0c.*\n"),
        ("3:", "two", "4:two again\n"),
    ],
)
def test_select_lines_counts_lines_like_sed(lines, grep, expected):
    assert select_lines(TEXT, lines, grep) == expected


@pytest.mark.parametrize(
    ("lines", "grep", "expected_error"),
    [("0:2", "", "from 1"), ("3:2", "", "invalid"), ("a:b", "", "invalid"), ("9:", "", "only 4"), ("", "x", "none")],
)
def test_select_lines_raises_for_empty_or_invalid_selection(lines, grep, expected_error):
    with pytest.raises(UserError, match=expected_error):
        select_lines(TEXT, lines, grep)


def test_render_entry_unescapes_json_strings():
    arguments = json.dumps({"path": "a.py", "content": "first\n第二"})
    assert (
        render_entry(Entry(Role.MODEL, b"", calls=(ToolCall("1", "write", arguments),)))
        == "write path: a.py\ncontent: first\n第二"
    )
    assert render_entry(Entry(Role.RESULT, b"", arguments)) == "path: a.py\ncontent: first\n第二"
    assert render_entry(Entry(Role.RESULT, b"", f"{arguments}\n{arguments}")) == f"{arguments}\n{arguments}"
    assert render_entry(Entry(Role.RESULT, b"", "[warn] C:\\new")) == "[warn] C:\\new"
