"""Assigns each call to a budget session. An agent cannot escape its budget by starting a chat or a sub-agent."""

from collections.abc import Iterable
from dataclasses import dataclass

from acsd.lru import Lru

IDLE_TIMEOUT_SECONDS = 30 * 60
MAX_TRACKED_SESSIONS = 4096
MAX_TRACKED_SUB_AGENTS = 20_000
RUN_PREFIX = "run:"


@dataclass(frozen=True)
class SessionActivity:
    """The budget session last used by a credential and session key."""

    credential: str
    session_key: str
    budget_session: str
    last_active_at: float
    task_id: str = ""  # a sub-agent's own id


class BudgetSessions:
    """Maps credentials and session keys to budget sessions."""

    def __init__(self, activities: list[SessionActivity]) -> None:
        """Restore `activities`, which are ordered oldest first."""
        self._activities: Lru[tuple[str, str], SessionActivity] = Lru(MAX_TRACKED_SESSIONS)
        self._sessions_by_agent_id: Lru[str, str] = Lru(MAX_TRACKED_SUB_AGENTS)
        for activity in activities:
            if activity.task_id:
                self._sessions_by_agent_id.put(activity.task_id, activity.budget_session)
            self._activities.put((activity.credential, activity.session_key), activity)

    def resolve_session(self, credential: str, session_key: str, parent_prefix: str | None, now: float) -> str:
        """Return the name of the call's budget session, and record the activity.

        `parent_prefix` is set for a sub-agent that has its own key. It is the known prefix of the parent's key, and may
        be empty.
        """
        last = self._activities.get((credential, session_key))
        if session_key and parent_prefix is None:
            name = session_key
        elif last and now - last.last_active_at < IDLE_TIMEOUT_SECONDS:
            name = last.budget_session
        elif parent_prefix is not None:
            name = self._find_parent(credential, parent_prefix) or self.resolve_session(credential, "", None, now)
        else:
            name = f"key:{credential[:8]}@{int(now)}"
        self._activities.put((credential, session_key), SessionActivity(credential, session_key, name, now))
        return name

    def resolve_sub_agent(self, agent_ids: Iterable[str], parent_id: str, default_session: str) -> str:
        """Return the budget session of `parent_id` if that is a sub-agent too, and otherwise `default_session`.

        The result is recorded for `agent_ids`, by which this sub-agent's children may name it.
        """
        name = self._sessions_by_agent_id.get(parent_id) or default_session
        for agent_id in agent_ids:
            self._sessions_by_agent_id.put(agent_id, name)
        return name

    def _find_parent(self, credential: str, prefix: str) -> str | None:
        """Return the session whose key is `prefix` without its separator, or else the latest that starts with it."""
        # A sub-agent may use another provider, and so another credential, than the parent that its key names.
        activities = [activity for activity in self._activities.values() if prefix or activity.credential == credential]
        activities.sort(key=lambda activity: activity.credential != credential)
        root_keys = [activity.session_key for activity in activities if activity.session_key == activity.budget_session]
        return (
            prefix[:-1]
            if prefix[:-1] in root_keys
            else next((key for key in root_keys if key.startswith(prefix)), None)
        )
