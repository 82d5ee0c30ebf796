"""Sessions with their totals and sub-agents, for `acsd sessions`, `acsd watch` and the dashboard."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from acsd.reports.prompt_size import get_prompt_size
from acsd.reports.records import ReportSource
from acsd.reports.titles import fill_titles
from acsd.store import activity, sessions, titles, usage
from acsd.store.activity import Stats
from acsd.store.rollups import CallFilter
from acsd.store.sessions import Selection
from acsd.store.titles import AlbumTitle

MAX_AGENTS_IN_LIST = 8
MAX_AGENTS_IN_DETAIL = 200

# Each key sorts ascending. Ties keep the most recently used session first.
SORT_KEYS: dict[str, Callable[[Stats], Any]] = {
    "last": lambda row: -row["lastCallAt"],
    "cost": lambda row: -row["costUsd"],
    "saving": lambda row: -row["savedUsd"],
    "calls": lambda row: -row["calls"],
    "name": lambda row: sessions.format_session_name(row["key"]),
    "project": lambda row: (not row["project"], row["project"]),
}


class SessionQuery(NamedTuple):
    """Selects a page of sessions. The text filters are case-insensitive substrings."""

    since: float = 0  # only calls from this time are counted
    sort: str = "last"
    search: str = ""  # in the name, key, title, project or agent
    project: str = ""
    agent: str = ""
    offset: int = 0
    limit: int | None = None
    group_by_project: bool = False  # order the projects by descending cost, and sort within each
    with_agents: bool = False


def list_sessions(source: ReportSource, query: SessionQuery) -> Stats:
    """Return the page of sessions that `query` selects, and the number of matching sessions."""
    rows = source.query_ledger(activity.list_session_summaries, CallFilter(since=query.since))
    for field, text in (("project", query.project), ("agent", query.agent)):
        rows = [row for row in rows if text.casefold() in row[field].casefold()] if text else rows
    if query.search:
        rows = _search_sessions(source, rows, query.search.casefold())
    rows.sort(key=SORT_KEYS[query.sort])
    projects = _summarize_projects(rows) if query.group_by_project else {}
    if projects:
        rows.sort(key=lambda row: (-projects[row["project"]]["costUsd"], row["project"]))
    page = rows[query.offset :][: query.limit]
    members = source.query_ledger(sessions.list_members, [row["key"] for row in page])
    max_agents = MAX_AGENTS_IN_LIST if query.with_agents else 0
    return {
        "sessions": _describe_sessions(source, page, CallFilter(query.since, members), max_agents),
        "sessionCount": len(rows),
        "projects": [projects[project] for project in dict.fromkeys(row["project"] for row in page) if projects],
    }


def get_session(source: ReportSource, selection: Selection) -> Stats | None:
    """Return the whole session that contains `selection`, with its agents, or None if it has no call."""
    if not selection.members:
        return None
    members = source.query_ledger(sessions.select_member_session, selection.members[0]).members
    rows = source.query_ledger(activity.list_session_summaries, call_filter := CallFilter(members=members))
    return next(iter(_describe_sessions(source, rows, call_filter, MAX_AGENTS_IN_DETAIL)), None)


def _summarize_projects(rows: Sequence[Stats]) -> dict[str, Stats]:
    return {
        project: {
            "project": project,
            "sessionCount": len(group),
            **{name: sum(row[name] for row in group) for name in activity.SUMMARY_SUMS},
        }
        for project, group in _group_rows(rows, "project").items()
    }


def _search_sessions(source: ReportSource, rows: list[Stats], text: str) -> list[Stats]:
    members = [row.member for row in _load_titles(source, None) if text in (row.title or "").casefold()]
    titled_keys = set(source.query_ledger(sessions.get_root_keys, members).values())

    def get_labels(row: Stats) -> str:
        return "\n".join([sessions.format_session_name(row["key"]), row["key"], row["project"], row["agent"]])

    return [row for row in rows if row["key"] in titled_keys or text in get_labels(row).casefold()]


def _describe_sessions(
    source: ReportSource, summaries: Sequence[Stats], call_filter: CallFilter, max_agents: int
) -> list[Stats]:
    """Add the name, title and totals to each of `summaries`, and up to `max_agents` agents unless that is 0."""
    agents_by_session = _group_rows(source.query_ledger(activity.aggregate_by_agent, call_filter), "key")
    album_titles = _load_titles(source, call_filter.members)
    root_keys = source.query_ledger(sessions.get_root_keys, {row.member for row in album_titles})
    session_titles: dict[str, str] = {}
    for row in sorted(album_titles, key=lambda row: row.lane != "main"):
        if row.title:
            session_titles.setdefault(root_keys[row.member], row.title)
    titles_by_album = {row.album_id: row.title or "" for row in album_titles}

    described = []
    for summary in summaries:
        name, agents = sessions.format_session_name(summary["key"]), agents_by_session[summary["key"]]
        session = {
            "session": name,
            "title": session_titles.get(summary["key"], ""),
            **summary,
            **usage.add_sums(agents),
            "subAgents": sum(agent["lane"] != "main" for agent in agents),
        }
        if max_agents:
            main_agent = next((agent for agent in agents if agent["lane"] == "main" and agent["album"]), agents[0])
            listed = [main_agent, *(agent for agent in agents if agent is not main_agent)][:max_agents]
            session["agents"] = [_describe_agent(source, agent, name, titles_by_album) for agent in listed]
            session["moreAgents"] = len(agents) - len(listed)
        described.append(session)
    return described


def _describe_agent(source: ReportSource, agent: Stats, session_name: str, titles_by_album: dict[str, str]) -> Stats:
    """Add the title and the prompt size to `agent`. A passed-through or deleted agent has no album."""
    album = source.query_albums(activity.get_albums_by_id, [agent["album"]]).get(agent["album"])
    latest_calls = source.query_ledger(activity.list_album_calls, [album.id], 1) if album else []
    return agent | {
        "session": session_name,
        "album": album and album.id,
        "title": titles_by_album.get(agent["album"], ""),
        "tank": get_prompt_size(album, latest_calls[0], source.config) if album and latest_calls else None,
    }


def _load_titles(source: ReportSource, members: Sequence[str] | None) -> list[AlbumTitle]:
    return source.query_albums(fill_titles, source.query_albums(titles.list_titles, members))


def _group_rows(rows: Iterable[Stats], key: str) -> dict[str, list[Stats]]:
    groups: dict[str, list[Stats]] = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return groups
