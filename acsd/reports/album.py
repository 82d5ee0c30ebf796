"""The dashboard's view of one album: its calls, prompt size and cache misses."""

from itertools import pairwise

from acsd.reports import explain
from acsd.reports.overview import serialize_calls
from acsd.reports.prompt_size import get_prompt_size
from acsd.reports.records import ReportSource
from acsd.reports.titles import compute_title
from acsd.store import activity, outlines, sessions
from acsd.store.activity import CallRow, Stats
from acsd.store.outlines import Outlines


def get_album_detail(source: ReportSource, album_id: str) -> Stats | None:
    """Return the totals, prompt size, calls and cache misses of `album_id`, or None if it does not exist."""
    album = source.query_albums(activity.get_albums_by_id, [album_id]).get(album_id)
    if album is None:
        return None
    calls = source.query_ledger(activity.list_album_calls, [album_id], explain.MAX_EXPLAINED_CALLS)
    totals = source.query_ledger(activity.get_album_totals, album_id)
    album_outlines = source.query_albums(outlines.load_outlines, album_id)
    call_numbers = {call.id: number for number, call in enumerate(calls, 1 + totals["calls"] - len(calls))}
    explained = explain.build_report(calls, explain.find_album_misses(source, calls, album_outlines), source.config)
    for miss in explained["misses"]:
        miss["number"] = call_numbers[miss["call"]]
    return {
        "album": album.id,
        "session": source.query_ledger(sessions.select_member_session, album.session_key or album.id).name,
        "title": source.query_albums(compute_title, album_id),
        "api": album.api,
        "lane": album.lane,
        "taskId": album.task_id,
        "retired": bool(album.retired),
        "totals": totals,
        "tank": get_prompt_size(album, calls[-1], source.config) if calls else None,
        "calls": _build_chart_rows(source, calls, call_numbers, album_outlines),
        "explained": explained,
    }


def _build_chart_rows(
    source: ReportSource, calls: list[CallRow], call_numbers: dict[int, int], album_outlines: Outlines
) -> list[Stats]:
    """Return a row for each of the client's billed calls.

    "otherTokens" is the size of the prompt that was not sent: the client's, or in observe mode the shaped one.
    """
    billed_calls = [call for call in calls if call.input_tokens and call.step in album_outlines and not call.purpose]
    sizes, rows = (
        album_outlines.compute_sizes({call.step for call in billed_calls}),
        serialize_calls(source, billed_calls),
    )
    for row, (previous, call) in zip(rows, pairwise([*billed_calls[:1], *billed_calls]), strict=True):
        client_tokens, shaped_tokens = sizes[call.step]
        unsent_tokens, sent_tokens = (shaped_tokens, client_tokens) if call.observed else (client_tokens, shaped_tokens)
        trims = album_outlines.list_trims(call.step, after=previous.step)
        row |= {
            "number": call_numbers[call.id],
            "trim": trims[0].event.description if trims else None,
            "trimSteps": [trim.step for trim in reversed(trims)],
            "otherTokens": round(call.input_tokens * unsent_tokens / max(1, sent_tokens)),
        }
    return rows
