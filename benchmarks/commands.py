"""Measure the latency of each command and MCP tool, on a small and a large database, with and without a daemon.

    python -m benchmarks.commands [--messages 100000]

The databases are those of the dashboard benchmark. A command is timed as a process, from its start to its end. A tool
is timed through the official MCP client. Results are medians in milliseconds; MCP startup is timed once.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import time

from mcp import Client, StdioServerParameters

from acsd.cli.daemon_client import run_operation
from acsd.demo import session
from benchmarks import dashboard
from benchmarks.home import create_temporary_home, run_daemon
from benchmarks.search import measure_ms, wait_until_indexed

REPEATS = 5
ACSD = [sys.executable, "-m", "acsd"]
COMMANDS = (
    "--help",
    "status",
    "state",
    "logs",
    "usage",
    "usage --by session",
    "budget",
    "cache stats",
    "config show",
    "connect codex",
    "search --all line",
    "recall {id}",
    "explain",
    "sessions",
    "show --session s0",
    "statusline",
    "forget --session s0 --dry-run",
    "doctor --offline",
    "run -- true",
    "watch --once",
    "dashboard --no-open",
    "reload",
    "replay --model gpt-5.4 {trace}",
)
DAEMON_ONLY_COMMANDS = ("run", "watch", "dashboard", "reload")
TOOLS = {
    "recall": {"id": "{id}"},
    "search": {"query": "line"},
    "session_state": {},
    "budget_status": {},
    "spending_audit": {},
    "cache_stats": {},
}


def measure_commands(placeholders, is_running):
    def run_command(arguments):
        process = subprocess.run([*ACSD, *arguments], input=b"{}", capture_output=True, check=False)
        assert process.returncode == 0 or (arguments == ["status"] and not is_running), process

    commands = [command for command in COMMANDS if is_running or not command.startswith(DAEMON_ONLY_COMMANDS)]
    return {
        command: statistics.median(
            measure_ms(run_command, command.format(**placeholders).split()) for _ in range(REPEATS)
        )
        for command in commands
    }


async def measure_tools(placeholders):
    server = StdioServerParameters(command=ACSD[0], args=[*ACSD[1:], "mcp", "--session", "s0"], env=dict(os.environ))
    started_at = time.perf_counter()
    async with Client(server) as client:
        await client.list_tools()
        times = {"mcp: start": [time.perf_counter() - started_at]}
        for tool, arguments in [*TOOLS.items()] * REPEATS:
            started_at = time.perf_counter()
            result = await client.call_tool(
                tool, {name: text.format(**placeholders) for name, text in arguments.items()}
            )
            assert not result.is_error, result
            times.setdefault(f"mcp: {tool}", []).append(time.perf_counter() - started_at)
    return {name: 1000 * statistics.median(seconds) for name, seconds in times.items()}


def measure_database(message_count):
    """Return the latencies for a database of `message_count` messages, with the daemon running and stopped."""
    with create_temporary_home("[budget.total]\nusd = 1e6\n[budget.session]\nusd = 1e6\n") as directory:
        trace = directory / "trace.json"
        trace.write_text(json.dumps({"messages": session.generate_messages(min(1000, message_count // 20))}))
        dashboard.populate_database(directory / "acsd.db", message_count)
        with run_daemon():
            wait_until_indexed()
            placeholders = {
                "id": run_operation("search", text="line", most=1, session="s0")["hits"][0]["id"],
                "trace": trace,
            }
            running_ms = measure_commands(placeholders, True) | asyncio.run(measure_tools(placeholders))
        return running_ms, measure_commands(placeholders, False) | asyncio.run(measure_tools(placeholders))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--messages", type=int, default=100_000)
    columns = [*measure_database(1000), *measure_database(parser.parse_args().messages)]
    print(" " * 32 + "".join(f"{title:>13}" for title in ("small, up", "small, down", "large, up", "large, down")))
    for name in columns[0]:
        print(f"{name:32}" + "".join(f"{f'{column[name]:.0f}' if name in column else '':>13}" for column in columns))


if __name__ == "__main__":
    main()
