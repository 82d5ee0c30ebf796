import pytest
from hypothesis import given
from hypothesis import strategies as st

from acsd.reports.diff import MAX_CHANGE_CHARS, MAX_CONTEXT_CHARS, Span, compare_texts


@pytest.mark.parametrize(
    ("old", "new", "span"),
    [
        ("a\nlimit 100 now\nb", "a\nlimit 150 now\nc", Span("limit ", "100", "150", " now")),
        ("one\ntwo", "one\ntwo\nthree", Span("", "two", "two\nthree", "")),
        ("keep this", "keep all this", Span("keep ", "this", "all this", "")),
        ("", "new", Span("", "", "new", "")),
    ],
)
def test_compare_texts_returns_first_change_at_word_boundaries(old, new, span):
    assert compare_texts(old, new) == span


texts = st.lists(st.sampled_from(["a", "b ", "\n", "长", "x" * 200])).map("".join)


@given(texts, texts, texts)
def test_compare_texts_returns_bounded_substrings_of_inputs(prefix, old, new):
    span = compare_texts(prefix + old, prefix + new)
    assert max(map(len, (span.before, span.after))) <= MAX_CONTEXT_CHARS + 1
    assert max(map(len, (span.removed, span.added))) <= MAX_CHANGE_CHARS + 1
    assert (span.before + span.removed).strip("…") in prefix + old
    assert (span.before + span.added).strip("…") in prefix + new
    assert (span.removed == span.added) == (old == new) or span.added.endswith("…")
