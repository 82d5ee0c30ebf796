"""Measures acsd's saving on real requests from Claude Code and Codex. Run with -s to print the costs.

The client runs one scripted session twice: directly against the provider, then under `acsd run`.
"""

import random
import sysconfig
from pathlib import Path

import pytest
from genai_prices import Usage, calc_price

from tests.clients.script import DONE, TASK
from tests.clients.test_sessions import assert_proxied_without_errors

TURNS = 150
MEDIAN_LINES, MAX_LINES = 60, 400
COMMAND_WEIGHTS = {"read": 35, "search": 20, "command": 30, "edit": 15}
UNBOUND_REASONING = {"reasoning_details": [{"text": "Thinking.", "signature": "signed"}]}
PROVIDER_BY_CLIENT = {"claude": "anthropic", "codex": "openai"}
TRIM_BOUND_CONFIG = "[waterline]\ntrim_bound_reasoning = true"


def generate_commands(work_directory):
    """Yield a seeded mix of shell commands, each on an excerpt of Python's standard library."""
    rng = random.Random(1)
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    lines = [line for path in sources for line in path.read_text(errors="replace").splitlines() if line.isascii()]
    (work_directory / "save").write_text('cat > "logs/$1"')
    for turn in range(TURNS):
        [kind] = rng.choices(list(COMMAND_WEIGHTS), list(COMMAND_WEIGHTS.values()))
        line_count = min(MAX_LINES, 1 + int(MEDIAN_LINES * rng.lognormvariate(0, 1)))
        text = "\n".join(lines[turn * MAX_LINES :][:line_count])
        (work_directory / f"logs/{turn}.py").write_text(text)
        yield {
            "read": f"cat logs/{turn}.py",
            "search": f"grep -n . logs/{turn}.py",
            "command": f"sh build {turn}.py",
            "edit": f"sh save {turn}.py <<'END'\n{text[:4000]}\nEND",
        }[kind]


def compute_total_usd(requests):
    """Return the cost of `requests` at the model's list prices."""

    def compute_price(upstream_request):
        cache_counts = {
            "cache_read_tokens": upstream_request.cached,
            "cache_write_tokens": upstream_request.written,
        }
        return calc_price(
            Usage(input_tokens=upstream_request.tokens, output_tokens=upstream_request.output, **cache_counts),
            upstream_request.model,
        ).total_price

    return float(sum(map(compute_price, requests)))


@pytest.mark.parametrize(
    ("client", "model", "is_bound", "settings", "max_ratio"),
    [
        ("claude", "claude-sonnet-5", False, "", 0.95),
        ("claude", None, True, "", 1.02),
        ("claude", None, True, TRIM_BOUND_CONFIG, 0.95),
        ("codex", "gpt-5.5", False, "", 0.95),
        ("codex", None, True, "", 1.02),
        ("codex", None, True, TRIM_BOUND_CONFIG, 0.95),
    ],
    ids=[
        "claude-unbound",
        "claude-bound",
        "claude-bound-trimmed",
        "codex-unbound",
        "codex-bound",
        "codex-bound-trimmed",
    ],
    indirect=["client"],
)
async def test_bill_stays_within_ratio_and_matches_reported_saving(
    client, provider, model, is_bound, settings, max_ratio
):
    async def run_session(launch_mode):
        provider.received.clear()
        provider._cache.clear()
        reasoning = {} if is_bound else UNBOUND_REASONING
        client.script.replies.extend(
            client.script.make_shell_call(command) | reasoning for command in generate_commands(client.work_directory)
        )
        result = await client.send_prompt(TASK, launch_mode=launch_mode)
        assert DONE in result.text and len(provider.received) == TURNS + 1
        return compute_total_usd(provider.received), provider.last.tokens

    client.model, provider.signs_reasoning = model, is_bound
    client.daemon.configure(f'[upstream]\nbehaves_like = "{PROVIDER_BY_CLIENT[client.name]}"\n{settings}')
    direct_usd, direct_tokens = await run_session("direct")
    proxied_usd, proxied_tokens = await run_session("run")
    [[saved_usd]] = (row.values() for row in client.daemon.query_rows("SELECT total(saved_usd) FROM calls"))
    print(f"\n{client.name}, {provider.last.model}, {settings or 'defaults'!r}")
    cost_ratio = proxied_usd / direct_usd
    print(f"  ${direct_usd:.2f} direct, ${proxied_usd:.2f} through acsd ({cost_ratio:.2f}), ${saved_usd:.2f} claimed")
    print(f"  last prompt: {direct_tokens:,} tokens direct, {proxied_tokens:,} through acsd")
    await assert_proxied_without_errors(client, provider)
    assert cost_ratio <= max_ratio
    assert saved_usd == pytest.approx(direct_usd - proxied_usd, abs=0.03 * direct_usd)
    if client.name == "claude":
        edits = [edit["type"].rpartition("_")[0] for edit in provider.last.body["context_management"]["edits"]]
        assert edits == ["clear_thinking"]
