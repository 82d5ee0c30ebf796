"""Holds what the levers have learned: about each conversation, each kind of traffic, and the user's pauses."""

from collections import defaultdict
from weakref import WeakKeyDictionary

import orjson

from acsd.faults import Faults
from acsd.lru import Lru
from acsd.proxy.call import ModelCall
from acsd.shaping.album import Album
from acsd.shaping.sizes import AnsweredPrompts
from acsd.spending.cache_lifetime import Pause, PauseKind, ReturnOdds, estimate_return_odds
from acsd.spending.lever_state import LeverState
from acsd.spending.levers import Lever, LeverHealth, MarkerBalance, StopReason
from acsd.store import ledger
from acsd.store.database import Database

MAX_CONVERSATIONS, MAX_TRAFFIC_KINDS = 2048, 1024
ODDS_MAX_AGE_SECONDS = 1800


class LeverStore:
    """Conversation states are stored with the ledger. What is known about a kind of traffic is in memory only."""

    def __init__(self, database: Database, faults: Faults) -> None:
        self._database, self._faults = database, faults
        self._states: Lru[str, LeverState] = Lru(MAX_CONVERSATIONS)
        self._answered_prompts: WeakKeyDictionary[Album, AnsweredPrompts] = WeakKeyDictionary()
        self._unsaved_states: dict[str, LeverState] = {}
        self._health: Lru[tuple[str, ...], LeverHealth] = Lru(MAX_TRAFFIC_KINDS)
        self._marker_balances: Lru[int, tuple[MarkerBalance, MarkerBalance]] = Lru(MAX_TRAFFIC_KINDS)
        self.preamble_times: Lru[int, float] = Lru(MAX_TRAFFIC_KINDS)  # when each MarkerPlan.preamble_key was sent
        self.uncached_models: Lru[str, bool] = Lru(MAX_TRAFFIC_KINDS)  # True if an unmarked prompt was not cached
        self._pauses: dict[str, list[Pause]] = {}
        self._odds: Lru[tuple[str, PauseKind], ReturnOdds] = Lru(MAX_TRAFFIC_KINDS)
        self._odds_loaded_at = 0.0

    async def load_state(self, album: Album) -> None:
        """Read the stored state of `album`, unless it is in memory. After an error, it starts empty."""
        if album.steps and self._states.get(album.id) is None:
            with self._faults.suppress_errors("ledger"):
                stored = await self._database.run(ledger.find_lever_state, album.id)
                if stored and self._states.get(album.id) is None:
                    self._states.put(album.id, stored)

    def get_state(self, album_id: str) -> LeverState:
        if (state := self._states.get(album_id)) is None:
            self._states.put(album_id, state := LeverState())
        return state

    def get_answered_prompts(self, album: Album) -> AnsweredPrompts:
        return self._answered_prompts.get(album) or self._answered_prompts.setdefault(album, AnsweredPrompts())

    def mark_unsaved(self, album_id: str) -> None:
        self._unsaved_states[album_id] = self.get_state(album_id)

    def pop_unsaved_states(self) -> list[tuple[str, str]]:
        """Return the album id and JSON of each state that has changed since the last call."""
        states, self._unsaved_states = self._unsaved_states, {}
        return [
            (album_id, orjson.dumps(state, option=orjson.OPT_NON_STR_KEYS).decode())
            for album_id, state in states.items()
        ]

    def get_health(self, call: ModelCall, lever: Lever) -> LeverHealth:
        key = call.model_key, call.identity.credential, call.identity.agent, lever
        if (health := self._health.get(key)) is None:
            self._health.put(key, health := LeverHealth())
        return health

    def find_stop_reason(self, call: ModelCall, state: LeverState, lever: Lever) -> StopReason | None:
        return state.account.stopped.get(lever) or self.get_health(call, lever).get_stop_reason(call.started_at)

    def get_marker_balances(self, traffic_key: int) -> tuple[MarkerBalance, MarkerBalance]:
        """Return the balances of the history marker and of the preamble marker."""
        if (balances := self._marker_balances.get(traffic_key)) is None:
            self._marker_balances.put(traffic_key, balances := (MarkerBalance(), MarkerBalance()))
        return balances

    async def load_pauses(self, now: float) -> None:
        """Read the recent pauses from the ledger, at most once in ODDS_MAX_AGE_SECONDS."""
        if now - self._odds_loaded_at < ODDS_MAX_AGE_SECONDS:
            return
        self._odds_loaded_at, pauses = now, defaultdict(list)
        with self._faults.suppress_errors("ledger"):
            for agent, pause in await self._database.run(ledger.list_recent_pauses, now):
                pauses[agent].append(pause)
            self._pauses, self._odds = pauses, Lru(MAX_TRAFFIC_KINDS)

    def get_odds(self, agent: str, kind: PauseKind) -> ReturnOdds:
        if (odds := self._odds.get((agent, kind))) is None:
            self._odds.put((agent, kind), odds := estimate_return_odds(kind, self._pauses.get(agent, ())))
        return odds

    async def record_exits(self, album_ids: list[str]) -> None:
        """Record that the agent of `album_ids` has exited, for those whose current pause has had no refresh."""
        for album_id in album_ids:
            if (entry := self.get_state(album_id).entry) and not entry.refreshed_at:
                entry.pause_kind = PauseKind.EXIT
                self.mark_unsaved(album_id)
        if states := self.pop_unsaved_states():
            await self._database.write(lambda db: ledger.save_lever_states(db, states))
