"""`acsd usage` and `acsd budget`, with the daemon running and stopped."""

import asyncio
import csv
import io
import json
import time

import pytest
from click.testing import CliRunner

from acsd.cli.commands import usage as usage_command
from acsd.cli.main import main
from acsd.store import usage as store
from tests.support.calls import compute_billed_usd, exhaust_budget, make_unique_prompt, read_ledger, try_request


@pytest.fixture(params=["running", "stopped"])
def acsd(request, daemon):
    async def run_command(*arguments, code=0):
        if request.param == "stopped":
            await daemon.stop()
        result = await asyncio.to_thread(CliRunner().invoke, main, arguments, env=daemon.environ)
        if request.param == "stopped":
            await daemon.start()
        assert result.exit_code == code, result.output
        return result.output

    return run_command


async def test_usage_totals_match_for_every_grouping(chat, provider, acsd):
    labels = {"x-acs-task-id": "7", "x-acs-task-name": "lint", "x-acs-batch-name": "b", "x-acs-group-name": "g"}
    await chat.send_request(make_unique_prompt(1))
    await chat.send_request(make_unique_prompt(2, 3000), "two", headers=labels)
    expected = {
        "day": [time.strftime("%Y-%m-%d")],
        "model": ["test-model"],
        "session": ["two", "one"],
        "project": [""],
        "agent": [""],
        "lane": ["sub", "main"],
        "task": ["lint", ""],
        "batch": ["b", ""],
        "group": ["g", ""],
    }
    assert tuple(expected) == usage_command.GROUPINGS == tuple(store.GROUPINGS)
    for by, names in expected.items():
        report = json.loads(await acsd("usage", "--by", by, "--json"))
        assert [row["name"] for row in report["rows"]] == names
        assert report["total"]["costUsd"] == pytest.approx(sum(map(compute_billed_usd, provider.received)))


async def test_usage_filters_by_days_and_session(chat, daemon, acsd, monkeypatch):
    real_time = time.time
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: real_time() - 3 * 86400)
        await chat.send_request(make_unique_prompt(1))
    await chat.send_request(make_unique_prompt(2))
    await chat.send_request(make_unique_prompt(3), "a b&c")
    for options, calls in (([], 3), (["--days", "2"], 2), (["--session", "a b&c"], 1)):
        assert json.loads(await acsd("usage", "--json", *options))["total"]["calls"] == calls
    assert "no session" in await acsd("usage", "--session", "none", code=1)


async def test_usage_never_shows_unknown_price_as_zero(chat, acsd):
    await chat.send_request(make_unique_prompt(1))
    await chat.send_request(make_unique_prompt(2), model="gpt-9-unlisted")
    _, priced, unpriced, total, note = (await acsd("usage", "--by", "model")).splitlines()
    assert "$0.001" in priced and "$" not in unpriced and "unknown" in unpriced and "+" in total and "[prices]" in note
    assert [
        row["costUsd"] == "" for row in csv.DictReader(io.StringIO(await acsd("usage", "--by", "model", "--csv")))
    ] == [False, True]


async def test_names_are_escaped_in_csv_and_terminal(chat, daemon, acsd):
    daemon.configure("[budget.session]\nusd = 1\n")
    for name in ("=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "a\n=1", "a;=1", 'a,"=1', "\x1b[2J[bold]"):
        await chat.send_request(make_unique_prompt(1, 10), name.encode().hex(), model=name)
    text = await acsd("usage", "--by", "model", "--csv")
    for separator in ",;":
        rows = list(csv.reader(io.StringIO(text), delimiter=separator))
        assert len(rows) == 11
        assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for row in rows for cell in row)
    daemon.configure("[budget.session]\nusd = 0\n")
    assert (await try_request(chat, make_unique_prompt(1, 10), None, user="\x1b[2J[bold]")).is_rejected
    for table in (await acsd("usage", "--by", "model"), await acsd("budget")):
        assert "x1b[2J[bold]" in table and all(line.isprintable() for line in table.split("\n"))


async def test_commands_report_empty_results(daemon, acsd):
    assert "No call" in await acsd("usage")
    assert "No budget is set" in await acsd("budget")
    daemon.configure("[budget.session]\ntokens = 5000\n")
    assert "5,000 tokens" in await acsd("budget")
    assert "no session 'nobody'" in await acsd("budget", "reset", "--session", "nobody", code=1)


async def test_budget_reset_closes_only_named_breaker_and_keeps_ledger(chat, daemon, acsd):
    for number, session in enumerate(("one", "two")):
        await chat.send_request(make_unique_prompt(number, 5000), session)
    daemon.configure("[budget.session]\nusd = 0.004\n[budget.total]\nusd = 1\n")
    assert (await acsd("budget")).count("blocking") == 2
    original_ledger = read_ledger(daemon)
    accounts = json.loads(await acsd("budget", "reset", "--session", "one", "--json"))["budgets"]
    states = {account["name"]: (account["tripped"], account["spentUsd"] > 0) for account in accounts}
    assert (
        states == {"one": (False, False), "two": (True, True), "": (False, True)}
        and read_ledger(daemon) == original_ledger
    )
    assert [(await try_request(chat, make_unique_prompt(0), name)).status for name in ("one", "two")] == [200, 402]
    accounts = json.loads(await acsd("budget", "reset", "--json"))["budgets"]
    assert {account["spentUsd"] for account in accounts} == {0}
    await chat.send_request(make_unique_prompt(0), "two", max_tokens=20)


@pytest.mark.parametrize("limit", ["session]\nusd = 0.004", "daily]\nusd = 0.004", "total]\ntokens = 4000"])
async def test_commands_in_budget_error_unblock_agent(chat, daemon, acsd, limit):
    daemon.configure(f"[budget.{limit}\n")
    for command_index in (1, 3):
        await acsd(*(await exhaust_budget(chat)).message.split("`")[command_index].split()[1:])
        await chat.send_request(make_unique_prompt(100 + command_index), max_tokens=20)


async def test_budget_add_extends_the_blocking_budget_for_the_current_period(chat, daemon, acsd, monkeypatch):
    daemon.configure("[budget.daily]\nusd = 0.004\n[budget.total]\nusd = 9\n")
    assert "select one" in await acsd("budget", "add", "1", code=1)
    assert "budget.total.tokens is not set" in await acsd("budget", "add", "5", "--total", "--tokens", code=1)
    for amount in ("0", "nan", "inf"):
        await acsd("budget", "add", amount, "--daily", code=2)
    await exhaust_budget(chat)
    assert "acsd budget add" in await acsd("budget")
    report = json.loads(await acsd("budget", "add", "2", "--json"))
    daily, total = report["budgets"]
    assert (daily["limitUsd"], total["limitUsd"], report["alerts"]) == (2.004, 9, [])
    assert daily["leftUsd"] == 2.004 - daily["spentUsd"] < 2.004
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + 90_000)
    assert json.loads(await acsd("budget", "--json"))["budgets"][0]["limitUsd"] == 0.004


@pytest.mark.parametrize(
    ("method", "path"), [("GET", "usage?by=x"), ("GET", "usage?since=x"), ("POST", "budget/reset?scope=x")]
)
async def test_admin_routes_require_token_and_reject_invalid_input(daemon, http_client, method, path):
    for headers, status in (({}, 401), (daemon.admin_headers, 400)):
        async with http_client.request(method, f"{daemon.url}/admin/{path}", headers=headers) as response:
            assert response.status == status


async def test_budget_report_ignores_calls_without_budget_session(chat, acsd):
    chat.daemon.configure("[budget.session]\nusd = 100")
    await chat.send_request(make_unique_prompt(1))
    await chat.daemon.services.databases.ledger.run(lambda db: db.execute("UPDATE calls SET budget_session = ''"))
    assert json.loads(await acsd("budget", "--json"))["budgets"] == []
    assert "failed" not in (await chat.daemon.run_cli("statusline")).text
