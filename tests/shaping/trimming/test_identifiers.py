import pytest

from acsd.shaping.trimming.identifiers import IdentifierTracker

LONG_NAME = "TestSearchRepositoryPreservesSourceWarningsWhenPreselectionIsEmpty"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("commit 7c042428 and 1234567a, 20260706 on 2026-07-06", "7c042428 1234567a"),
        ("id 123f45a2-5fa5-421f-a665-8ad7b66ba376.", "123f45a2-5fa5-421f-a665-8ad7b66ba376"),
        (f"func {LONG_NAME}(t) {'QUJD4' * 40}", LONG_NAME),
        (r'{"body": "Done.\n\nThanks\n\tload_cart()"}', "load_cart"),
        (r"src\node_modules\test_cart", "node_modules test_cart"),
        ("cart.go-12-total_due", "go-12-total_due"),
        ("--dry_run, ---no_cache and 汉字total_due", "dry_run no_cache total_due"),
        ("x" * 3990 + " across_two_slices across_two_slices", "across_two_slices"),
    ],
    ids=["hashes", "uuid", "long", "escaped", "windows", "line-prefix", "flags", "slices"],
)
def test_tracker_lists_only_complete_identifiers(text, expected):
    assert IdentifierTracker([]).format_unseen(text, 1000) == f" Names: {expected}"
