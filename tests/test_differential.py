"""Random sessions are played directly and through acsd. `ACSD_DIFFERENTIAL_SEEDS=50` plays more of them."""

import os
from types import SimpleNamespace

import pytest

from tests.support.agent import Agent
from tests.support.calls import compute_billed_usd, read_ledger
from tests.support.daemon import PRICES
from tests.support.messages import MODEL
from tests.support.provider import Provider
from tests.support.random_sessions import PROFILES, WINDOW_TOKENS, ScriptedClient, generate_script

SEED_COUNT = int(os.environ.get("ACSD_DIFFERENTIAL_SEEDS", "3"))
ACTION_COUNT = 70
MAX_SAVING_ERROR = 0.05  # of the direct bill
# The default floor, scaled to the window.
CONFIG = "[waterline]\ntrim_floor_tokens = 12000\n"


def compute_bill_usd(provider):
    return sum(compute_billed_usd(request) for request in provider.received if not request.fault)


@pytest.mark.parametrize("seed", range(SEED_COUNT))
@pytest.mark.parametrize("api_name", PROFILES)
async def test_random_session_succeeds_unmixed_and_reports_its_real_saving(
    daemon, provider, http_client, api_name, seed
):
    profile, script = PROFILES[api_name], generate_script(seed, ACTION_COUNT)
    prices = PRICES.replace("1000000", str(WINDOW_TOKENS))
    daemon.configure(CONFIG, "".join(prices.replace(MODEL, model) for model in profile.models))
    async with Provider() as direct_provider:
        provider.window = direct_provider.window = WINDOW_TOKENS
        direct_target = SimpleNamespace(url=direct_provider.url.removesuffix("/v1"))
        await ScriptedClient(profile, Agent(profile.api, direct_target, direct_provider, http_client)).play_script(
            script
        )
    await ScriptedClient(profile, Agent(profile.api, daemon, provider, http_client)).play_script(script)

    direct_usd, proxied_usd, ledger = compute_bill_usd(direct_provider), compute_bill_usd(provider), read_ledger(daemon)
    assert sum(row["cost_usd"] for row in ledger) == pytest.approx(proxied_usd)
    saved_usd = sum(row["saved_usd"] for row in ledger)
    assert saved_usd == pytest.approx(direct_usd - proxied_usd, abs=MAX_SAVING_ERROR * direct_usd)
