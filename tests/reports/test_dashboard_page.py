"""Tests of the dashboard in Chromium. An unexpected console message, such as a CSP violation, fails the test."""

import asyncio
import os
import re
import shutil
import sqlite3
import time
from contextlib import closing
from datetime import date

import pytest
from aiohttp import web

from acsd.cli.formatting import format_total_cost, format_usd
from acsd.reports.overview import get_midnight
from tests.support.agent import Agent
from tests.support.apis import CHAT
from tests.support.daemon import LOW_TRIGGER_CONFIG
from tests.support.messages import (
    make_session,
    make_system_message,
    make_tool_call,
    make_tool_definition,
    make_tool_output,
    make_tool_result,
    make_tool_turns,
    make_user_message,
)

HTML_INJECTION = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
TIMEOUT_MS = 30_000

LONG_SESSION = make_session("Port the build.", count=24, tokens=500)

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
if os.environ.get("CI") != "true":
    pytest.importorskip("playwright")
    pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")


@pytest.fixture
async def page():
    from playwright.async_api import async_playwright

    assert CHROMIUM, "Chromium is not on the PATH"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS)
        page, console_messages = await browser.new_page(), []
        page.set_default_timeout(TIMEOUT_MS)
        page.on("console", lambda message: console_messages.append(message.text))
        page.on("pageerror", lambda error: console_messages.append(str(error)))
        yield page
        await browser.close()
    assert [
        text
        for text in console_messages
        if not any(word in text for word in ("401", "404", "Failed to fetch", "net::"))
    ] == []


@pytest.fixture
def create_link(daemon, http_client):
    async def create_link():
        async with http_client.post(f"{daemon.url}/admin/dashboard", headers=daemon.admin_headers) as response:
            return (await response.json())["url"]

    return create_link


async def expect_text(locator, text):
    """Wait until `locator` has exactly `text`, in which the CLI's hyphen stands for the page's minus sign."""
    from playwright.async_api import expect

    await expect(locator).to_have_text(re.sub(r"-(?=\$)", "\N{MINUS SIGN}", text), timeout=TIMEOUT_MS)


def get_tile_value(page, label):
    return page.locator(".tile", has=page.locator("h2", has_text=re.compile(label))).locator(".value")


def get_cost_cells(rows):
    return rows.locator("td:nth-child(6)")


async def send_to_project(agent, session, directory, task):
    messages = [make_system_message(f"Working directory: {directory}\n"), make_user_message(task)]
    await agent.send_request(messages, session, stream=True)


async def test_dashboard_navigates_to_stub_comparison_and_escapes_html(page, create_link, chat, daemon):
    daemon.configure("[waterline]\ntrim_floor_tokens = 8000\n[budget.session]\ntokens = 5000000")
    original = f"{HTML_INJECTION}\n{make_tool_output('first', 0, 600)}"
    messages = [
        make_system_message(),
        make_user_message(f"Port {HTML_INJECTION}"),
        make_tool_call("x", name="<b>run"),
        make_tool_result("x", original),
    ]
    messages += make_tool_turns("b", 44, 600)
    await chat.send_conversation(messages, HTML_INJECTION)
    await chat.send_request([make_system_message(HTML_INJECTION), *messages[1:]], HTML_INJECTION)
    await chat.send_request(
        make_session("Survey.", "s", 1), HTML_INJECTION, model=HTML_INJECTION, headers={"x-acs-task-id": HTML_INJECTION}
    )
    trim_count, requested_urls = (await chat.get_state())["trimCount"], []
    page.on("request", lambda request: requested_urls.append(request.url))

    await page.goto(await create_link())
    await page.locator("tr.child").first.wait_for()
    await page.get_by_text("of 5M tokens").wait_for()
    assert "ticket" not in page.url
    assert await page.locator(".gauge", has_text="of 5M tokens").count() == 1
    assert await page.locator("rect.spent").count() > 0
    assert await page.locator("main :is(img, script)").count() == 0

    await page.get_by_role("link", name="Port <img").click()
    await page.locator("a.link").first.wait_for()
    assert await page.locator("h1").inner_text() == f"Port {HTML_INJECTION}"
    assert (await page.locator("path.trim").count(), await page.locator("circle.miss").count()) == (trim_count, 1)
    assert await page.locator(".diff ins").inner_text() == HTML_INJECTION
    await page.get_by_role("group", name="Cached and fresh").press("ArrowRight")
    assert "The system text changed." in await page.locator(".tooltip").inner_text()

    await page.get_by_role("searchbox").fill("<B>")
    await page.locator("a.link").click()
    await page.locator("dialog pre").first.locator("button.id").first.click()
    await page.get_by_text("Back to the list").wait_for()
    stub_pane, original_pane = page.locator("dialog pre").first, page.locator("dialog pre").last
    assert "acsd recall" in await stub_pane.inner_text()
    assert await original_pane.text_content() == original
    assert await page.locator(":is(main, dialog) :is(img, script)").count() == 0
    assert await page.title() == f"Port {HTML_INJECTION} · acsd"
    assert all(url.startswith(daemon.url) for url in requested_urls)

    await page.keyboard.press("Escape")
    await page.wait_for_url(lambda url: "stub=" not in url)
    light_background = await page.evaluate("getComputedStyle(document.body).backgroundColor")
    await page.emulate_media(color_scheme="dark")
    assert await page.evaluate("getComputedStyle(document.body).backgroundColor") != light_background
    await page.set_viewport_size({"width": 360, "height": 700})
    for view_url in (page.url, f"{daemon.url}/dashboard#"):
        await page.goto(view_url)
        await page.locator("tbody").first.wait_for()
        async with asyncio.timeout(TIMEOUT_MS / 1000):
            while await page.evaluate("document.documentElement.scrollWidth") > 360:  # noqa: ASYNC110
                await asyncio.sleep(0.05)


async def test_dashboard_requires_ticket_then_polls_daemon(page, create_link, chat, daemon):
    daemon.environ["ACCESS"] = "an-access-token"
    daemon.configure('auth_token_env = "ACCESS"')
    await page.goto(f"{daemon.url}/dashboard")
    await page.get_by_text("for a link to this page").wait_for()

    await page.goto(await create_link())
    await page.get_by_text("No call has passed through acsd yet.").wait_for()
    await chat.send_request(
        make_session("Port the build."), key="an-access-token", tools=[make_tool_definition("bash")]
    )
    await page.get_by_role("link", name="Port the build.").wait_for()
    await page.reload()
    await page.get_by_role("link", name="Port the build.").wait_for()


async def test_periods_are_the_calendar_periods_of_usage(page, create_link, agents, daemon, run_command):
    for agent in agents:
        await agent.send_request(make_session("Yesterday.", tokens=2000), "old", stream=True)
    with closing(sqlite3.connect(daemon.state_directory.path / "acsd.db")) as db, db:
        db.execute("UPDATE calls SET started_at = ? - iif(id = 1, 6.5 * 86400, 1)", (get_midnight(date.today()),))
    for agent in agents:
        await agent.send_conversation(make_session("Today.", count=2), stream=True)
    await page.goto(await create_link())
    costs = set()
    for label, options in (("Today", ["--days", "1"]), ("7 days", ["--days", "7"]), ("All", [])):
        await page.get_by_role("link", name=label, exact=True).click()
        total = (await run_command("usage", "--json", *options))["total"]
        await expect_text(get_tile_value(page, "Calls"), str(total["calls"]))
        await expect_text(get_tile_value(page, "Spent"), format_total_cost(total))
        await expect_text(get_tile_value(page, "Net"), format_usd(total["savedUsd"]))
        costs.add(total["costUsd"])
    assert len(costs) == 3


async def test_sessions_can_be_paged_sorted_searched_and_grouped(page, create_link, agents, run_command):
    await send_to_project(agents[0], "costly", "/src/shop", "Rewrite the checkout. " * 3000)
    for number in range(25):
        await send_to_project(agents[number % len(agents)], f"s{number}", "/src/blog", f"Small task {number}.")
    await page.goto(await create_link())
    rows = page.locator("tr.session")
    await page.get_by_role("link", name="Next").click()
    await rows.filter(has_text="costly · shop").wait_for()
    assert await rows.count() == 1
    await page.get_by_role("link", name="Cost", exact=True).click()
    await rows.nth(24).wait_for()
    sessions = (await run_command("sessions", "--sort", "cost", "--limit", "25", "--json"))["sessions"]
    assert await get_cost_cells(rows).all_inner_texts() == list(map(format_total_cost, sessions))

    await page.get_by_role("link", name="By project").click()
    await page.locator("tr.group").first.wait_for()
    projects = (await run_command("usage", "--by", "project", "--json"))["rows"]
    assert await get_cost_cells(page.locator("tr.group")).all_inner_texts() == list(map(format_total_cost, projects))
    await page.get_by_role("searchbox").press_sequentially("task 17")
    await rows.nth(1).wait_for(state="detached")
    await expect_text(rows.locator("a"), "Small task 17.")
    await expect_text(page.locator("tr.group td").first, "/src/blog1 session")


async def test_session_row_totals_its_sub_agents(page, create_link, agents, run_command):
    await agents[0].send_request(make_session("Port the build.", count=1), stream=True)
    for number in range(6):
        model = "test-model" if number else "gpt-9-unlisted"
        messages, headers = make_session(f"Survey {number}.", tokens=1000), {"x-acs-task-id": f"t{number}"}
        await agents[number % len(agents)].send_request(messages, headers=headers, model=model, stream=True)
    expected = format_total_cost((await run_command("usage", "--session", "one", "--json"))["total"])
    assert expected.endswith("+")
    await page.goto(await create_link())
    await expect_text(get_cost_cells(page.locator("tr.session")), expected)
    assert await page.locator("tr.child").count() == 7
    await page.get_by_role("link", name="Survey 3.").click()
    await expect_text(page.locator("tr.selected a"), "Survey 3.")
    await expect_text(get_tile_value(page, "Spent"), expected)


async def test_page_reconnects_after_a_restart(page, daemon_process, provider, http_client):
    await daemon_process.start()
    agent = Agent(CHAT, daemon_process, provider, http_client)
    await agent.send_request(LONG_SESSION[:2], stream=True)
    daemon_process.environ["ACS_PORT"] = str(daemon_process.state_directory.read_address().port)
    await page.goto((await daemon_process.run_cli("dashboard", "--json")).json()["url"])
    await page.get_by_role("link", name="Port the build.").click()
    await expect_text(page.locator("h1"), "Port the build.")
    assert (await daemon_process.run_cli("restart")).code == 0
    await agent.send_request(LONG_SESSION[:4], stream=True)
    await expect_text(get_tile_value(page, "Calls"), "2")
    await daemon_process.kill()
    await page.get_by_text("acsd is not answering").wait_for()
    await daemon_process.start()
    await expect_text(page.locator("#health"), "Live")
    await expect_text(page.locator("h1"), "Port the build.")


@pytest.mark.parametrize(("report", "health"), [("pulse", "not answering"), ("overview", "out of date")])
async def test_stalled_request_is_reported_and_retried(page, create_link, chat, report, health):
    await page.goto(await create_link())
    await expect_text(page.locator("#health"), "Live")
    await expect_text(get_tile_value(page, "Calls"), "0")
    stalled_routes = []
    await page.route(f"**/data/{report}*", lambda route: stalled_routes.append(route), times=1)
    await chat.send_request(LONG_SESSION[:2], stream=True)
    await page.locator("#health", has_text=health).wait_for()
    await expect_text(page.locator("#health"), "Live")
    await expect_text(get_tile_value(page, "Calls"), "1")


async def test_budgets_quota_and_failures_are_shown(
    page, create_link, agents, daemon, provider, report_quota, run_command
):
    daemon.configure("[budget.session]\nusd = 1\n[budget.daily]\nusd = 100")
    for number in range(6):
        await agents[number % len(agents)].send_request(make_session(f"Task {number}."), f"s{number}", stream=True)
    await report_quota(0.42, int(time.time()) + 3600)
    await page.goto(await create_link())
    [daily] = [row for row in (await run_command("budget", "--json"))["budgets"] if row["scope"] == "daily"]
    for label, expected in (("Today", f"{format_usd(daily['leftUsd'])} left"), ("Claude quota, 5h", "58% left")):
        await expect_text(page.locator(".gauge", has_text=label).locator("> span").nth(1), expected)

    async def reply_with_error(_):
        return web.json_response({"error": {"message": "No."}}, status=403)

    provider.override = reply_with_error
    async with agents[0].post(LONG_SESSION[:2], "denied", stream=True) as response:
        assert response.status == 403
    await page.locator(".failures tr", has_text="failed upstream").wait_for()
    daemon.configure("[budget.daily]\nusd = 0.001")  # no call follows, so only the pulse can show this
    await page.locator("header .alert", has_text="acsd budget add").wait_for(timeout=TIMEOUT_MS / 2)
    async with agents[1].post(LONG_SESSION[:2], "refused", stream=True) as response:
        assert response.status == 402
    await page.locator(".failures tr", has_text="refused").get_by_text("daily budget").wait_for()


async def test_observe_mode_is_kept_apart_from_real_savings(page, create_link, agent, daemon, run_command):
    daemon.configure(f'mode = "observe"\n{LOW_TRIGGER_CONFIG}')
    await agent.send_conversation(LONG_SESSION, "observed", stream=True)
    daemon.configure(LOW_TRIGGER_CONFIG)
    await agent.send_conversation(make_session("Active work.", "b", 16, 500), "active", stream=True)
    total = (await run_command("usage", "--json"))["total"]
    assert total["savedUsd"]
    await page.goto(await create_link())
    await expect_text(get_tile_value(page, "Net"), format_usd(total["savedUsd"]))
    await expect_text(get_tile_value(page, "Would save"), format_usd(total["wouldSaveUsd"]))
    for session, heading in (("observed", "What acsd would have sent"), ("active", "What the model sees")):
        await page.goto(f"{daemon.url}/dashboard#session={session}")
        await page.locator(".title", has_text=f"/ {session}").wait_for()
        await page.locator("a.link").first.click()
        await expect_text(page.locator("dialog[open] h3").first, heading)


async def test_live_updates_and_back_keep_the_users_position(page, create_link, agents, chat, daemon):
    daemon.configure(LOW_TRIGGER_CONFIG)
    await chat.send_conversation(LONG_SESSION, stream=True)
    for number in range(20):
        await send_to_project(agents[number % len(agents)], f"s{number}", "/src", f"Task {number}.")
    await page.goto(await create_link())
    await page.get_by_role("link", name="7 days").click()
    await page.locator("a[href*='period=7d']", has_text="Task 5.").focus()  # once it is rendered for that period
    await send_to_project(chat, "new", "/src", "New task.")
    await page.get_by_role("link", name="New task.").wait_for()
    assert await page.evaluate("document.activeElement.textContent") == "Task 5."

    link = page.get_by_role("link", name="Port the build.")
    await link.evaluate("(link) => link.scrollIntoView({ block: 'center' })")
    scroll_position = await page.evaluate("scrollY")
    await link.click()
    chart, tooltip = page.get_by_role("group", name="Cached and fresh"), page.locator(".tooltip:visible strong")
    for _ in range(3):
        await chart.press("ArrowLeft")
    await chat.send_request([*LONG_SESSION, *make_tool_turns("b", 1)], stream=True)
    await expect_text(get_tile_value(page, "Calls"), "26")
    assert (await tooltip.inner_text()).startswith("Call 22,")
    await page.keyboard.press("ArrowLeft")
    assert (await tooltip.inner_text()).startswith("Call 21,")

    for close_dialog in (page.go_back, page.get_by_role("button", name="Close").click):
        await page.locator("a.link").first.click()
        await page.locator("dialog[open]").wait_for()
        await close_dialog()
        await page.wait_for_url(lambda url: "stub=" not in url)
        await page.locator("dialog").wait_for(state="hidden")
        await expect_text(page.locator("h1"), "Port the build.")
    await page.go_back()
    await link.wait_for()
    await expect_text(page.locator("[aria-label=Period] [aria-current]"), "7 days")
    assert await page.evaluate("scrollY") == scroll_position > 0


async def test_misses_have_costs_and_trim_marks_open_their_messages(page, create_link, agent, daemon, run_command):
    daemon.configure(LOW_TRIGGER_CONFIG)
    await agent.send_conversation(LONG_SESSION, stream=True)
    await agent.send_request([make_system_message("Other rules."), *LONG_SESSION[1:]], stream=True)
    miss = (await run_command("explain", "--json"))["misses"][-1]
    trim = (await run_command("show", "--trims", "--json"))["trims"][0]
    await page.goto(f"{await create_link()}&album={miss['album']}")  # as `acsd demo` links it
    row = page.locator(".cause", has=page.get_by_role("heading", name=miss["title"])).locator("li")
    await expect_text(row.locator("> span").last, format_usd(miss["costUsd"]))
    assert (await row.inner_text()).startswith("Call 26")
    assert await page.title() == "Port the build. · acsd"

    await page.get_by_role("link", name="Trim at call").first.click()
    links = page.locator("dialog[open] a.link")
    await links.first.wait_for()
    assert await links.count() == len(trim["removed"])
    await links.last.click()
    original = (await run_command("recall", trim["removed"][-1]["recallId"], "--json"))["text"]
    await expect_text(page.locator("dialog pre").last, original)
    await page.keyboard.press("Escape")
    await page.wait_for_url(lambda url: "trim=" not in url)
