from acsd import tokens


def test_cached_token_count_matches_its_text():
    texts = ["hello world", "hello wxrld", "", "漢字 " * tokens.SLICE_CHARS]
    assert [tokens.count_tokens(text) for text in texts[:3]] == [2, 4, 0]
    assert list(map(tokens.count_tokens, texts)) == list(map(tokens.count_tokens, texts))
    assert tokens.count_tokens(texts[3] * 2) == 2 * tokens.count_tokens(texts[3])
