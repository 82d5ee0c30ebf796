"""The lexical checks that precede semantic matching."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acsd.replies import english, lexical_checks


def list_pairs(first, second):
    first_normalized, second_normalized = (
        lexical_checks.normalize_message(first),
        lexical_checks.normalize_message(second),
    )
    return (
        first_normalized
        and second_normalized
        and lexical_checks.list_pairs_to_verify(first_normalized, second_normalized)
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Hi! Could you please list the open ports? Thanks.", "list the  open ports"),
        ("What\u2019s a mutex?", "Explain what a mutex is."),
        ("How can I pin a version", "Show me how to pin a version, please."),
        ("In Rust, how do I read a file?", "How do I read a file in Rust?"),
        ("Write a regex that matches a date.", "Write me a regex to match a date."),
        ("Switch the proxy off.", "Switch off the proxy."),
        ("What is heapsort's worst case?", "Tell me the worst case of heapsort."),
        ("Move it to Oslo from Rome.", "Move it from Rome to Oslo."),
        ("Please sort these: 5, 2, 9", "Sort these: 5, 2, 9"),
    ],
)
def test_rephrasings_normalize_to_same_text(first, second):
    [(first_normalized, second_normalized)] = list_pairs(first, second)
    assert first_normalized == second_normalized


def test_replaced_word_adds_context_window_pair():
    text = "List {} changes between these two releases for our weekly newsletter."
    assert list_pairs(text.format("major"), text.format("important"))[1] == (
        "list major changes between these",
        "list important changes between these",
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Convert 72 Fahrenheit to Celsius", "Convert 27 Fahrenheit to Celsius"),
        ("Merge dev into main.", "Merge main into dev."),
        ("Copy it from staging to production.", "Copy it to staging from production."),
        ("Find rows with cats and dogs", "Find rows with cats or dogs"),
        ("What does git push -f do?", "What does git push -F do?"),
        ("Open the README file", "Open the readme file"),
        ("Total = 1\nprint(total)", "total = 1\nprint(total)"),
        ("Compute (a + b) / c", "Compute a + b / c"),
        ("What is 5!", "What is 5?"),
        ("Explain ls .", "Explain ls"),
        ("Is 1,000 above 999?", "Is 1, 000 above 999?"),
        ("Who is the mayor?", "Who was the mayor?"),
        ("Delete the old log.", "Delete the old logs."),
        ("Delete a branch.", "Delete the branch."),
        ("Are there few bugs?", "Are there a few bugs?"),
        ("Print a and b", "Print and b"),
        ("The build is red?", "The build is red."),
        ("Can you browse the web?", "Browse the web."),
        ("Encrypt my notes.", "Decrypt my notes."),
        ("Create a folder named images.", "Create a folder named pictures."),
        ("Explain the remove method.", "Explain the delete method."),
        ("Show the biggest picture.", "Display the largest image."),
        ("Zeige Dateien mit Endung", "Zeige Dateien ohne Endung"),
        ("Translate into French: can you help me", "Translate into French: help me"),
        ("Count the words in the red hat", "Count the words in red hat"),
        ("How do you say yes please", "How do you say yes"),
        ('Split on "a  b".', 'Split on "a b".'),
        ("Run this\nif x:\n  f()\n  g()", "Run this\nif x:\n  f()\ng()"),
        ("If it passes, commit and push.", "Commit and push if it passes."),
        ("Find a file that opens slowly.", "Find a file to open slowly."),
        ("Explain this " + "word " * 100, "Please explain this " + "word " * 100),
    ],
)
def test_lexical_checks_reject_different_meanings(first, second):
    assert not list_pairs(first, second)
    assert not list_pairs(second, first)


TOKENS = [
    *sorted(english.REQUEST_START_WORDS)[::9],
    "Please",
    "thanks",
    "the",
    "a",
    "In",
    "to",
    "from",
    "what's",
    "\ud83d",
]
messages = st.lists(st.sampled_from([*TOKENS, *" ,.?:\n\"'`ßİ"]) | st.text(max_size=3), max_size=12).map(" ".join)


@given(messages, messages)
def test_lexical_checks_are_symmetric_and_reflexive(first, second):
    assert bool(list_pairs(first, second)) == bool(list_pairs(second, first))
    assert lexical_checks.normalize_message(first) is None or list_pairs(first, first)


@given(messages, messages, st.integers(0, 999))
def test_normalization_preserves_numbers(before, after, number):
    assert not list_pairs(f"{before} {number} {after}", f"{before} {number + 1} {after}")
