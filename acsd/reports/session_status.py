"""The figures in `acsd statusline`."""

from collections.abc import Mapping

from acsd.config.spending import BudgetSettings
from acsd.store import activity, budget_report, sessions, usage
from acsd.store.activity import Stats
from acsd.store.connection import Connection
from acsd.store.sessions import Selection

# A longer TTL of a model family is only an upper bound.
MAX_EXACT_TTL_SECONDS = 3600


def build_session_status(
    db: Connection,
    selection: Selection | None,
    ttls_by_album: Mapping[str, float],
    settings: BudgetSettings,
    now: float,
) -> Stats:
    """Return the totals and cache expiry of `selection`, and the budgets, quotas and alerts that apply to it.

    `ttls_by_album` has the cache TTL in seconds by the model's family, for an upstream that is not a known provider.
    """
    agents = activity.aggregate_by_agent(db, selection.call_filter) if selection else []
    budget_sessions = sessions.list_budget_sessions(db, selection)[:1] if selection else []
    limits = budget_report.build_report(db, settings, now, budget_sessions)
    album_id = next((agent["album"] for agent in agents if agent["lane"] == "main" and agent["album"]), None)
    last_call = activity.find_last_billed_call(db, album_id) if album_id else None
    family_ttl_seconds = ttls_by_album.get(album_id or "", 0)
    ttl_seconds = last_call and last_call.cache_ttl_seconds
    if not ttl_seconds and family_ttl_seconds <= MAX_EXACT_TTL_SECONDS:
        ttl_seconds = family_ttl_seconds
    return {
        "session": selection.name if selection else None,
        "totals": usage.add_sums(agents),
        "cacheExpiresAt": last_call.started_at + ttl_seconds if last_call and ttl_seconds else None,
        "budgets": limits["budgets"],
        "quotas": [
            quota for quota in limits["quotas"] if not last_call or last_call.credential.startswith(quota["credential"])
        ],
        "alerts": limits["alerts"],
    }
