"""The `replay` command."""

import os
import time
from pathlib import Path

import click

from acsd.cli.options import json_option
from acsd.cli.output import print_json
from acsd.errors import UserError
from acsd.escaping import escape_unprintable


@click.command(name="replay")
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path(path_type=Path))
@click.option(
    "--by",
    "grouping",
    type=click.Choice(["project", "session"]),
    help="What a row shows. Default: a session if every PATH is a file, and otherwise a project.",
)
@click.option("--model", help="Price every call as this model. Default: the model recorded in the file.")
@click.option("--ignore-times", is_flag=True, help="Ignore the time between calls, so that no cache expires.")
@json_option
def replay_transcripts(
    paths: tuple[Path, ...], grouping: str | None, model: str | None, ignore_times: bool, as_json: bool
) -> None:
    """Estimate what acsd would have saved on recorded sessions. Nothing is sent or stored.

    With no PATH, read the logs of Claude Code, Codex, opencode, Gemini CLI, pi and OpenClaw. A PATH is such a log, a
    directory of them, or JSON with Chat Completions messages. It may be compressed with gzip or zstd.
    """
    from rich.console import Console
    from rich.progress import Progress

    from acsd.cli.views import replay as replay_view
    from acsd.config.loading import ConfigSources
    from acsd.reports.replay import Replay
    from acsd.reports.replay_report import ReplayReport
    from acsd.reports.transcripts import discovery

    locations = paths or discovery.find_agent_locations(os.environ, Path.home())
    files = dict.fromkeys(
        file for path in locations for file in (discovery.list_log_files(path) if path.is_dir() else [path])
    )
    report = ReplayReport(Replay(ConfigSources(os.environ).load_config(), model, ignore_times, time.time()))
    named_files, console = set(paths), Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task_id, call_task_id = progress.add_task("Files", total=len(files)), progress.add_task("Calls", total=None)
        for file in files:
            report.add_file(file, file in named_files, lambda: progress.advance(call_task_id))
            progress.advance(task_id)
    if as_json:
        print_json(report.to_json())
    elif not files and not paths:
        click.echo("No agent's logs were found in their usual directories. Pass a log or a directory as PATH.")
    else:
        is_by_session = grouping == "session" if grouping else bool(paths) and named_files == files.keys()
        replay_view.print_replay_report(report.to_json(), is_by_session)
    if report.errors:
        raise UserError("\nError: ".join(map(escape_unprintable, report.errors)))


COMMANDS = [replay_transcripts]
