"""Replays many files, and totals them by session and by project."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from acsd.errors import UserError
from acsd.reports import transcripts
from acsd.reports.replay import Replay
from acsd.reports.replay_result import ReplayResult
from acsd.reports.transcripts.recording import Recording
from acsd.wire.codec import Json


class ReplayReport:
    """The results so far. A file that fails is listed in `errors`, and does not affect the others."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._sessions: list[Json] = []
        self._proxied_sessions: list[Json] = []
        self._projects: defaultdict[str, ReplayResult] = defaultdict(ReplayResult)
        self._total = ReplayResult()
        self.errors: list[str] = []

    def add_file(self, path: Path, is_named: bool, on_progress: Callable[[], None]) -> None:
        """Replay `path`. Unless the user named it (`is_named`), a file that is no log or has no call is ignored."""
        try:
            for recording in transcripts.read_recordings(path):
                if recording.turns or (is_named and recording.notes):
                    self._add_result(path, recording, self._replay.replay_recording(recording, on_progress), is_named)
        except UserError as error:
            if is_named or not isinstance(error, transcripts.NotALogError):
                self.errors.append(str(error))

    def to_json(self) -> Json:
        projects = [{"project": project or None, **result.to_json()} for project, result in self._projects.items()]
        return {
            "files": self._sessions,
            "projects": sorted(projects, key=lambda row: -row["direct"]["costUsd"]),
            "total": self._total.to_json(),
            "leftOut": self._proxied_sessions,
            "errors": self.errors,
        }

    def _add_result(self, path: Path, recording: Recording, result: ReplayResult, is_named: bool) -> None:
        labels = {"file": str(path), "agent": recording.agent, "project": recording.project or None}
        if result.is_proxied:
            self._proxied_sessions.append(labels)
            return
        self._sessions.append({**labels, **result.to_json(), "notes": result.notes})
        if result.calls_by_model:
            self._total.add_result(result)
            self._projects[recording.project].add_result(result)
            if is_named and path.suffix != ".db" and result.calls_by_model == result.unpriced_calls_by_model:
                self.errors.append(f"{path}: {result.notes[-1]}")
