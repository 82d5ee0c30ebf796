"""`acsd statusline`, and budgets, quota windows and alerts in `status`, `watch` and /metrics."""

import json
import re
import time

from acsd.cli.formatting import format_usd
from tests.support.messages import make_session, make_user_message

CLAUDE_MODEL = "claude-sonnet-4-5"


async def test_statusline_reports_the_calling_session(claude, daemon, run_command):
    daemon.configure("[budget.session]\nusd = 5\n[budget.daily]\nusd = 50")
    await claude.send_conversation(make_session("Port the build.", count=2), "mine", model=CLAUDE_MODEL)
    await claude.send_request(make_session("Other work.", "o"), "other")
    cost_usd = (await run_command("usage", "--session", "mine", "--json"))["total"]["costUsd"]
    daemon.environ["PYTHONPROFILEIMPORTTIME"] = "1"
    result = await daemon.run_cli("statusline", stdin=json.dumps({"session_id": "mine"}).encode())
    cost, saving, cache, budget = result.stdout.decode().removesuffix("\n").split(" | ")
    assert (cost, budget) == (f"acsd: {format_usd(cost_usd)}", f"session budget {format_usd(5 - cost_usd)} left")
    assert re.fullmatch(r"(saved|lost) \$[\d.]+", saving)
    assert re.fullmatch(r"cache \d+m\d\ds", cache)
    assert not re.findall(r"\| +(click|asyncio|sqlite3|http\.client|pydantic)\n", result.stderr)


async def test_statusline_reports_an_expired_cache(claude, run_command, backdate_calls):
    await claude.send_conversation(make_session("Port the build.", count=1), model=CLAUDE_MODEL)
    backdate_calls(3601)
    assert "cache expired" in await run_command("statusline")


async def test_statusline_never_fails_for_its_caller(daemon):
    for stdin in (b"", b"[]", b'{"session_id": "new \\ud83d"}'):
        assert (await daemon.run_cli("statusline", stdin=stdin)).text == "acsd: no calls yet\n"
    await daemon.stop()
    result = await daemon.run_cli("statusline")
    await daemon.start()
    assert (result.code, result.text) == (0, "acsd is not running\n")


async def test_quota_and_alerts_appear_in_every_report(chat, daemon, run_command, report_quota, http_client):
    resets_at = int(time.time()) + 3600
    await report_quota(0.42, resets_at)
    daemon.configure("[budget.daily]\ntokens = 5")
    async with chat.post([make_user_message("One more.")]) as response:
        assert response.status == 402
    for command in ("status", "watch"):
        text = " ".join((await daemon.run_cli(command)).text.split())
        assert "Quota claude 5h: 42% used, resets" in text
        assert "To continue, run `acsd budget add" in text
    assert re.search(r"one test-model 402 refused", text)
    line = await run_command("statusline", "--session", "plan")
    assert "daily budget 0 tokens left | 5h quota 58% left | blocked: budget" in line
    async with http_client.get(f"{daemon.url}/metrics") as response:
        metrics = await response.text()
    assert re.search(r'acsd_quota_used_percent\{plan="claude",window="5h",.*\} 42\n', metrics)
    assert re.search(rf"acsd_quota_reset_time_seconds\{{.*\}} {resets_at}\n", metrics)
    assert 'acsd_budget_left_tokens{scope="daily"} 0\n' in metrics
    assert 'acsd_alerts{kind="budget",blocking="true"} 1\n' in metrics
    assert 'acsd_rejected_calls_total{code="budget_exceeded"} 1\n' in metrics
