"""Detects a log that was written through acsd, by finding its calls in the ledger."""

from collections import defaultdict
from pathlib import Path

from acsd.reports.transcripts.recording import Recording
from acsd.store import recorded_calls

# A log has the time of a reply or of a request, and the ledger that of a request.
MAX_TIME_DIFFERENCE_SECONDS = 900
MIN_MATCHING_CALLS = 3


def is_in_ledger(recording: Recording, database_path: Path) -> bool:
    """Return whether the ledger at `database_path` has shaped calls with the times and sizes of `recording`."""
    calls = [
        (turn.reply.timestamp, turn.usage.input) for turn in recording.turns if turn.usage and turn.reply.timestamp
    ]
    if not calls:
        return False
    timestamps = [timestamp for timestamp, _ in calls]
    earliest, latest = min(timestamps) - MAX_TIME_DIFFERENCE_SECONDS, max(timestamps) + MAX_TIME_DIFFERENCE_SECONDS
    start_times = defaultdict(list)
    for input_tokens, started_at in recorded_calls.list_shaped_calls(database_path, earliest, latest):
        start_times[input_tokens].append(started_at)
    # A consecutive run, because single sizes also match by coincidence in a busy ledger.
    run_length = 0
    for timestamp, input_tokens in calls:
        is_match = any(abs(at - timestamp) <= MAX_TIME_DIFFERENCE_SECONDS for at in start_times.get(input_tokens, ()))
        if (run_length := run_length + 1 if is_match else 0) >= min(MIN_MATCHING_CALLS, len(calls)):
            return True
    return False
