"""Classification of provider errors, and the model families that bind reasoning."""

import pytest

from acsd.upstream.errors import Overflow, Unit, is_outage, parse_overflow
from acsd.upstream.providers import get_model_family


@pytest.mark.parametrize(
    ("error", "window", "prompt"),
    [
        ("maximum context length is 128000 tokens. Your messages resulted in 130001 tokens.", 128000, 130001),
        ("maximum context length is 65536 tokens. You requested 70000 (62000 in the messages", 65536, 62000),
        ("prompt is too long: 213,462 tokens > 200,000 maximum", 200000, 213462),
        ('{"raw":"{\\"message\\":\\"prompt is too long: 9 tokens \\u003e 8 maximum\\"}"}', 8, 9),
        ("The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)", 1048575, 1196265),
        ('{"type":"exceed_context_size_error","n_prompt_tokens":5000,"n_ctx":4096}', 4096, 5000),
        ("Your request exceeded model token limit: 262144", 262144, None),
        ("Range of input length should be [1, 129024]", 129024, None),
        ("This model's maximum prompt length is 131072 but the request contains 140000 tokens.", 131072, 140000),
        ('{"error":{"code":"1261","message":"Prompt exceeds max length"}}', None, None),
        ("Your input exceeds the context window of this model.", None, None),
        ("The input (40001 tokens) is longer than the model's context length (32768 tokens).", 32768, None),
        ("The decoder prompt (length 9000) is longer than the maximum model length of 8192.", 8192, None),
        ("Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096. Given: 5000", 4096, None),
        ("prompt token count of 140000 exceeds the limit of 128000", 128000, None),
        ("Prompt contains 40000 tokens, too large for model with 32768 maximum context length", None, None),
        ("Input length 9000 exceeds the maximum allowed input length of 8160 tokens.", 8160, None),
        ("The number of tokens to keep from the initial prompt is greater than the context length", None, None),
        ("Please reduce the length of the messages or completion.", None, None),
        ("Context size has been exceeded.", None, None),
        ("The conversation does not fit in the context window.", None, None),
        ("Too many input tokens.", None, None),
    ],
)  # fmt: skip
def test_parse_overflow_reads_each_provider_format(error, window, prompt):
    assert parse_overflow(error.encode()) == Overflow(window, prompt)


@pytest.mark.parametrize(
    ("status", "error", "unit"),
    [
        (413, "<html>nginx</html>", Unit.BYTES),
        (413, '{"type":"request_too_large","message":"Request exceeds the maximum size"}', Unit.BYTES),
        (400, "Request payload size exceeds the limit: 20971520 bytes.", Unit.BYTES),
        (413, "Request body too large for gpt-4o model. Max size: 8000 tokens.", Unit.BYTES),
        (413, "Prompt is too long", Unit.TOKENS),
        (400, "Too much media: 0 document pages + 101 images > 100", Unit.IMAGES),
        (400, "At most 5 image(s) may be provided in one request.", Unit.IMAGES),
    ],
)
def test_parse_overflow_reads_unit(status, error, unit):
    assert parse_overflow(error.encode(), status).unit is unit


@pytest.mark.parametrize(
    "error",
    [
        "Rate limit reached: input is too long for your tokens per min",
        "Unknown model.",
        "max_tokens: 100000 > 64000, which is the maximum allowed number of output tokens",
        "max_tokens is too large: 90000. This model supports at most 16384 completion tokens.",
        "Invalid 'input[3].call_id': string too long. Expected a string with maximum length 64.",
        "messages.4.content.1.image.source.base64: image exceeds 5 MB maximum",
        "context deadline exceeded",
    ],
)
def test_parse_overflow_ignores_other_errors(error):
    assert parse_overflow(error.encode()) is None


@pytest.mark.parametrize(
    ("status", "error", "expected"),
    [
        (429, b"", True),
        (503, b"", True),
        (200, b'{"error":{"type":"overloaded_error"}}', True),
        (200, b'{"error":{"code":502}}', True),
        (200, b'{"error":{"code":400}}', False),
        (400, b'{"error":{"type":"api_error"}}', False),
    ],
)
def test_is_outage_reads_body_only_with_status_200(status, error, expected):
    assert is_outage(status, error) is expected


def test_model_family_reports_bound_reasoning():
    bound = ["claude-fable-5-1", "anthropic/claude-opus-5.5", "claude-sonnet-5-6-20261101", "gpt-6.2-sol", "unheard-of"]
    unbound = [
        "claude-opus-5",
        "claude-sonnet-5-20260801",
        "claude-haiku-4-5-20251001",
        "claude-3-7-sonnet",
        "gpt-5.6-sol",
    ]
    assert [model for model in bound + unbound if get_model_family(model).binds_reasoning] == bound
