"""The inputs to shaping other than the conversation and the album."""

from typing import NamedTuple

from acsd.config.schema import WaterlineSettings
from acsd.shaping.album import AnsweredCall
from acsd.shaping.entry import MessageEditor


class ShapingContext(NamedTuple):
    """The settings, model properties and current time for shaping one request."""

    editor: MessageEditor
    model: str
    now: float
    waterline: WaterlineSettings
    last_call: AnsweredCall | None = None  # on any branch of the album
    keep_after_compaction: bool = True
    window_tokens: int | None = None  # a known window: set by the user, or learned from a provider's error
    window_hint_tokens: int | None = None  # a price table's figure; it only times the archiving of stale tool output
    max_prompt_bytes: int | None = None  # known limit on the size of the request body
    max_image_count: int | None = None  # known limit on the number of images in a request
    client_compaction_tokens: int | None = None  # prompt size, in provider tokens, at which the client compacts
    known_compaction_tokens: int | None = None  # the same, but only if it does not depend on `window_hint_tokens`
    is_priced_trim_stopped: bool = False  # priced trims lost money, so only a limit triggers a trim
    is_carry_stopped: bool = False  # carrying earlier turns past a compaction lost money, so only a recap is added
    reply_tokens: int = 0  # tokens that the request reserves for the reply
    tokens_per_count: float = 1.0  # provider tokens per token that acsd counts
    read_price: float | None = None  # price of a cached token, in any unit
    write_price: float | None = None  # price of an uncached token, in the same unit
    cache_ttl_seconds: float = 24 * 3600  # idle time after which the provider's cache has certainly expired
    hits_only_at_breakpoints: bool = False
    binds_reasoning: bool = False
    reasoning_field: str = ""  # field that the provider requires on every model turn
    recalled_text: str = ""  # excerpts of stored text to append to a new user message
    recall_tool: str = ""  # name of acsd's recall tool, if the request defines it
    call_id_pattern: str = r"(?s).+"
