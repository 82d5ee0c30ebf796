"""The size of an album's latest prompt, by segment: prefix, archive and recent turns."""

from acsd.config.schema import Config
from acsd.reports.model_lookup import resolve_model_info
from acsd.shaping.conversation import Preamble, Prompt
from acsd.shaping.trimming.policy import compute_limits
from acsd.store.activity import AlbumRow, CallRow, Stats
from acsd.upstream.providers import get_host_traits
from acsd.upstream.shaping_context import build_shaping_context
from acsd.wire import DIALECTS


def get_prompt_size(album: AlbumRow, latest_call: CallRow, config: Config) -> Stats:
    """Return the segment sizes of `album` and the trim thresholds, scaled to the window of `latest_call.model`."""
    model_info = resolve_model_info(latest_call.model, latest_call.upstream, config, latest_call.started_at)
    context = build_shaping_context(
        DIALECTS[album.api], latest_call.model, get_host_traits(latest_call.upstream), model_info, config, 0.0
    )
    limits = compute_limits(Prompt(Preamble(), []), context)
    total, archive, recent = (album.state.get(f"{part}Tokens", 0) for part in ("waterTotal", "archive", "recent"))
    return {
        "totalTokens": total,
        "prefixTokens": max(0, total - archive - recent),
        "archiveTokens": archive,
        "recentTokens": recent,
        "floorTokens": limits.floor if config.waterline.policy == "priced" and model_info.price_tiers else None,
        "triggerTokens": limits.trigger,
        "windowTokens": model_info.window_tokens,
        "messages": album.state.get("messages", 0),
        "trims": album.state.get("trimCount", 0),
    }
