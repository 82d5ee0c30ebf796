"""Estimate what a recorded session would have cost through acsd.

The direct side is the usage in the log. The acsd side runs the daemon's shaping, and estimates its usage from the
direct one as observe mode does. Where the log has no usable cache counts, the provider's cache is simulated: it holds
the unchanged prefix of the previous prompt until the model changes or the TTL expires.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial

from acsd.config.loading import get_database_path
from acsd.config.schema import Config
from acsd.reports.model_lookup import resolve_model_info
from acsd.reports.replay_cache import CacheSimulator, find_cache_terms
from acsd.reports.replay_result import ReplayResult
from acsd.reports.replay_thread import CHAT, RecordedRequest, RequestBuilder, ShorteningDetector
from acsd.reports.transcripts import proxied
from acsd.reports.transcripts.recording import Recording, Turn
from acsd.shaping import calibration, plan, sizes
from acsd.shaping.album import Album, AlbumMetadata, AnsweredCall, Event
from acsd.shaping.context import ShapingContext
from acsd.shaping.draft import Draft
from acsd.shaping.entry import Entry
from acsd.shaping.identity import Identity
from acsd.shaping.trimming import decisions
from acsd.shaping.trimming.ceilings import get_client_compaction_tokens, get_known_compaction_tokens
from acsd.spending.cache_lifetime import MIN_PAUSE_SECONDS, Pause, PauseKind, estimate_return_odds
from acsd.spending.levers import Lever
from acsd.spending.prices import PriceTiers, Usage, compute_list_price_usd
from acsd.spending.savings import BaselineEstimator, SentCall, Size
from acsd.upstream.cache_terms import CacheTerms, apply_lever_state
from acsd.upstream.catalog import ModelInfo
from acsd.upstream.providers import HOUR, MIN_CACHE_TTL_SECONDS, get_host_traits
from acsd.upstream.shaping_context import build_shaping_context, get_cache_ttl_seconds
from acsd.wire import codec

IDENTITY = Identity(session_key="replay", identifies_one_conversation=True)
CLIENT_EDITS_NOTE = "The agent removed old tool output itself. No saving is counted from there to its next compaction."


@dataclass(frozen=True)
class ReplayOptions:
    """What a replay assumes in place of the log."""

    config: Config
    model: str | None  # prices every call as this model
    ignore_times: bool
    get_model_info: Callable[[str], ModelInfo]


@dataclass
class _Thread:
    """The state of one agent: the main one, or a sub-agent."""

    requests: RequestBuilder
    cache: CacheSimulator
    album: Album = field(default_factory=lambda: Album("replay", CHAT.name, IDENTITY, AlbumMetadata()))
    estimator: BaselineEstimator = field(default_factory=lambda: BaselineEstimator(is_observed=True))
    detector: ShorteningDetector = field(default_factory=ShorteningDetector)
    direct_tokens: int = 0  # of the previous call
    has_1h_ttl: bool = False
    has_reasoning: bool = False
    is_edited_by_client: bool = False
    is_pause_billed: bool = False  # its last call is counted with this recording, and has a timestamp


class Replay:
    """Replays recordings. Use one instance for all files, since a fork's or a resumed session's log repeats calls."""

    def __init__(self, config: Config, model: str | None, ignore_times: bool, priced_at: float) -> None:
        get_model_info = cache(partial(resolve_model_info, host="", config=config, now=priced_at))
        self._options = ReplayOptions(config, model, ignore_times, get_model_info)
        self._lineages: dict[str, frozenset[str]] = {}  # by turn id
        self._pauses: defaultdict[str, list[Pause]] = defaultdict(list)  # by agent

    def replay_recording(self, recording: Recording, on_progress: Callable[[], None] = lambda: None) -> ReplayResult:
        """Replay every turn of `recording`, calling `on_progress` after each."""
        lineage = frozenset(recording.lineage or [recording.agent])
        duplicate_ids = {turn.id for turn in recording.turns if lineage & self._lineages.get(turn.id, frozenset())}
        result = ReplayResult(is_proxied=True)
        if not (recording.is_proxied or proxied.is_in_ledger(recording, get_database_path(self._options.config))):
            session = _SessionReplay(self._options, recording, duplicate_ids, self._pauses[recording.agent])
            result = session.replay_turns(on_progress)
        if not result.is_proxied:
            for turn in recording.turns:
                if turn.id:
                    self._lineages[turn.id] = self._lineages.get(turn.id, lineage) | lineage
        return result


class _SessionReplay:
    """The replay of one recording."""

    def __init__(
        self, options: ReplayOptions, recording: Recording, duplicate_ids: set[str], pauses: list[Pause]
    ) -> None:
        self._options, self._recording, self._duplicate_ids, self._pauses = options, recording, duplicate_ids, pauses
        self._result = ReplayResult(notes=recording.notes[:])
        tools = tuple(CHAT.read_tool(codec.dumps(tool), tool) for tool in recording.tools)
        get_odds, entry_cache = cache(partial(estimate_return_odds, pauses=pauses[:])), dict[int, Entry]()
        self._threads = defaultdict[str, _Thread](
            lambda: _Thread(RequestBuilder(tools, entry_cache), CacheSimulator(get_odds))
        )

    def replay_turns(self, on_progress: Callable[[], None]) -> ReplayResult:
        # In a log with usage, a turn without any was never billed: it failed, or was copied from another session.
        turns = [turn for turn in self._recording.turns if turn.usage] or self._recording.turns
        result = self._result
        for turn_index, turn in enumerate(turns):
            if not self._replay_turn(turn, self._threads[turn.thread]):
                if result.is_proxied:
                    return ReplayResult(is_proxied=True)
                result.add_note(
                    f"Only the first {turn_index:,} of {len(turns):,} calls are counted. The history then"
                    " exceeds the model's window, and the file does not record how the agent would have compacted it."
                )
                break
            on_progress()
        for thread in self._threads.values():
            self._bill_pause(thread, math.inf)
        if duplicate_count := sum(turn.id in self._duplicate_ids for turn in turns):
            result.add_note(f"{duplicate_count:,} calls are counted with an earlier file, which also contains them.")
        for model, call_count in result.unpriced_calls_by_model.items():
            problem = f"no price is known for the model {model!r}" if model else "the file specifies no model"
            result.add_note(
                f"{call_count:,} calls are not priced: {problem}; choose one with --model,"
                " or give its prices under [prices] in the configuration."
            )
        return result

    def _replay_turn(self, turn: Turn, thread: _Thread) -> bool:
        """Shape `turn` and add its cost to the result. Return False if the rest of the recording cannot be counted."""
        options, album, model = self._options, thread.album, self._options.model or turn.model
        model_info = options.get_model_info(model)
        request = None if turn.is_side_call else thread.requests.build_request(turn)
        if request is None or not request.conversation.entries or model_info.price_tiers is None:
            if turn.usage or (request and request.conversation.entries):
                usage = turn.usage or Usage(0, 0)
                self._bill_call(turn, model, usage, usage, {})
            return True

        last_call = album.last_call
        is_same_model = last_call is not None and last_call.model == model
        thread.is_edited_by_client &= request.is_extension
        if thread.detector.is_shortened(turn, request, is_same_model):
            if not self._recording.has_client_edits:
                self._result.is_proxied = True
                return False
            thread.is_edited_by_client = True
            self._result.add_note(CLIENT_EDITS_NOTE)
        reported_tokens = turn.usage.prompt_tokens if turn.usage else 0
        if calibration.estimate_tokens_per_count(reported_tokens, request.size.tokens):
            album.set_tokens_per_count(reported_tokens / request.size.tokens)
        direct_tokens = reported_tokens or round(request.size.tokens * album.metadata.tokens_per_count)
        if direct_tokens > (model_info.window_tokens or math.inf):
            if turn.usage is None or model != turn.model:
                return False
            model_info = replace(model_info, window_tokens=None)  # the provider accepted this prompt

        now = self._get_start_time(turn, album.metadata.used_at)
        self._bill_pause(thread, now)
        thread.has_1h_ttl |= turn.has_1h_ttl and get_cache_ttl_seconds(model, False) < HOUR
        thread.has_reasoning |= "reasoning_details" in turn.reply.message
        context, terms = self._build_context(thread, model, model_info, now)
        is_warm = is_same_model and now - album.metadata.used_at <= get_cache_ttl_seconds(model, thread.has_1h_ttl)
        direct_usage = self._get_direct_usage(turn, thread, request, direct_tokens, is_warm)
        draft = _shape_request(album, request, context)
        shaped_usage, saved_usd = self._estimate_shaped_usage(
            turn, thread, request, draft, direct_usage, context, terms
        )
        thread.direct_tokens = direct_tokens
        thread.is_pause_billed = self._bill_call(turn, model, direct_usage, shaped_usage, saved_usd)
        self._result.trim_count += draft.is_trimmed and thread.is_pause_billed and not thread.is_edited_by_client
        thread.is_pause_billed &= turn.reply.timestamp is not None and not options.ignore_times
        return True

    def _get_start_time(self, turn: Turn, last_call_at: float) -> float:
        timestamps = [node.timestamp for node in (turn.reply.parent, turn.reply) if node and node.timestamp is not None]
        return max(timestamps[0], last_call_at) if timestamps and not self._options.ignore_times else last_call_at

    def _build_context(
        self, thread: _Thread, model: str, model_info: ModelInfo, now: float
    ) -> tuple[ShapingContext, CacheTerms | None]:
        config, terms = self._options.config, None
        if model_info.price_tiers and not self._recording.is_subscription:
            terms = find_cache_terms(
                model, model_info.price_tiers, thread.has_1h_ttl, thread.has_reasoning, config.keep_alive.enabled
            )
        context = build_shaping_context(
            CHAT, model, get_host_traits(""), model_info, config, now, thread.album, thread.has_1h_ttl
        )
        agent, observed_tokens = self._recording.client_name, thread.album.metadata.compaction_tokens
        context = context._replace(
            client_compaction_tokens=get_client_compaction_tokens(agent, model_info.window_tokens),
            known_compaction_tokens=get_known_compaction_tokens(agent, context.window_tokens, observed_tokens),
        )
        state = thread.cache.state
        return apply_lever_state(context, state, state.get_entry(model), terms), terms

    def _get_direct_usage(
        self, turn: Turn, thread: _Thread, request: RecordedRequest, input_tokens: int, is_warm: bool
    ) -> Usage:
        """Return the recorded usage of `turn`, or a simulated one if that does not apply or has no cache counts."""
        usage, options = turn.usage, self._options
        if usage and usage.cache_read is not None and options.model in (None, turn.model) and not options.ignore_times:
            return usage
        prefix_tokens = round(input_tokens * request.size.prefix_tokens / request.size.tokens)
        read_tokens = min(input_tokens, thread.direct_tokens if request.is_extension else prefix_tokens) * is_warm
        output_tokens = (usage.output if usage else 0) or thread.requests.get_entry(turn.reply).tokens
        write_tokens = input_tokens - read_tokens
        return Usage(input_tokens, output_tokens, read_tokens, write_tokens, write_tokens * thread.has_1h_ttl)

    def _estimate_shaped_usage(
        self,
        turn: Turn,
        thread: _Thread,
        request: RecordedRequest,
        draft: Draft,
        direct_usage: Usage,
        context: ShapingContext,
        terms: CacheTerms | None,
    ) -> tuple[Usage, dict[Lever, float]]:
        """Return the usage of `turn` through acsd, and its saving by lever."""
        state, direct_pass = thread.cache.state, direct_usage.first_pass
        price_tiers = self._options.get_model_info(context.model).price_tiers
        assert price_tiers is not None
        state.has_compacted |= any(step.event is Event.COMPACTION for step in draft.steps)
        has_trim = bool(draft.step and draft.step.trim_count)
        # Any other difference comes from converting the log, and the real request would not have had it.
        is_shaped = (has_trim or state.has_compacted) and not thread.is_edited_by_client
        size = Size(*sizes.measure_shaped_prompt(draft)) if is_shaped else request.size
        ttl_seconds = terms.client_ttl.seconds if terms else MIN_CACHE_TTL_SECONDS
        preamble_tokens = request.conversation.preamble.tokens
        [shaped_pass] = thread.estimator.estimate_calls(
            SentCall(context.model, context.now, direct_pass, request.size, size, preamble_tokens, ttl_seconds)
        )
        pause = PauseKind.EXIT if turn.thread else PauseKind.PERSON
        pause = PauseKind.TOOL if "tool_calls" in turn.reply.message else pause
        prefix_tokens = shaped_pass.input * size.prefix_tokens / size.tokens
        sent_pass, saved_usd = thread.cache.apply_lifetime(shaped_pass, prefix_tokens, context, terms, pause)
        direct_usd, shaped_usd = (compute_list_price_usd(usage, price_tiers) for usage in (direct_pass, shaped_pass))
        is_carrying = state.has_compacted and (size.tokens > request.size.tokens or not has_trim)
        saved_usd[Lever.CARRY if is_carrying else Lever.TRIMS] = direct_usd - shaped_usd
        state.account.add_call(direct_usd, saved_usd, draft.is_trimmed_at_limit)
        return direct_usage.replace_first_pass(sent_pass), saved_usd

    def _bill_call(self, turn: Turn, model: str, direct: Usage, shaped: Usage, saved_usd: dict[Lever, float]) -> bool:
        """Add `turn` to the result. Return False if an earlier file has it."""
        if turn.id in self._duplicate_ids:
            return False
        result = self._result
        result.calls_by_model[model] += 1
        if turn.reply.timestamp is not None and self._recording.has_dates:
            result.extend_period(turn.reply.timestamp)
        if price_tiers := self._options.get_model_info(model).price_tiers:
            result.direct.add_usage(direct, price_tiers)
            result.shaped.add_usage(shaped, price_tiers)
            result.add_savings(saved_usd)
        else:
            result.unpriced_calls_by_model[model] += 1
        return True

    def _bill_pause(self, thread: _Thread, until: float) -> None:
        """Add the refreshes between the last call of `thread` and the time `until`, and learn from that pause."""
        entry, terms = thread.cache.state.entry, thread.cache.terms
        refreshes = thread.cache.send_refreshes(until)
        if not (entry and terms and thread.is_pause_billed):
            return
        if until - entry.called_at >= MIN_PAUSE_SECONDS:
            self._pauses.append(Pause(entry.pause_kind, until - entry.called_at, has_ended=until < math.inf))
        for usage in refreshes:
            self._add_refresh(usage, terms.price_tiers)

    def _add_refresh(self, usage: Usage, price_tiers: PriceTiers) -> None:
        self._result.shaped.add_usage(usage, price_tiers)
        self._result.add_savings({Lever.REFRESHES: -compute_list_price_usd(usage, price_tiers)})
        self._result.refresh_count += 1


def _shape_request(album: Album, request: RecordedRequest, context: ShapingContext) -> Draft:
    """Shape `request`, and commit it to `album` as an answered call."""
    conversation, identity = request.conversation, replace(IDENTITY, is_manual=request.is_manual)
    draft = plan.extend_prompt(album, album.match_prefix(conversation), conversation, identity, context)
    if reason := decisions.find_trim_reason(draft, context):
        draft = decisions.trim_prompt(draft, reason, context)
    head = plan.select_head(album, draft)
    if draft.compaction_tokens:
        album.record_compaction_size(draft.compaction_tokens)
    for step in draft.steps:
        album.add_step(step)
    album.advance_head(head, context.now)
    step_number = draft.step.number if draft.step else 0
    album.record_call(AnsweredCall(step_number, context.now, context.model, context.cache_ttl_seconds, conversation))
    return draft
