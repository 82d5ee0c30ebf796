"""The semantic tier, with the real default models. Outside CI, tests that need them run only if they are cached."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

from acsd.config.replies import SemanticSettings
from acsd.replies.models import Verifier
from acsd.store import replies
from tests.support.daemon import wait_until
from tests.support.messages import (
    make_assistant_message,
    make_system_message,
    make_tool_call,
    make_tool_definition,
    make_user_message,
)

ORIGINAL, REPHRASED = "Give me a short history of Unix.", "Could you give me a brief history of Unix, please?"


@pytest.fixture(scope="session")
def verifier(tmp_path_factory):
    """A directory with the default verifier, converted once for all tests."""
    defaults, directory = SemanticSettings(), tmp_path_factory.mktemp("verifier")

    def fetch_file(model, name):
        return Path(hf_hub_download(model, name, local_files_only=os.environ.get("CI") != "true"))

    try:
        for name in ("onnx/model_quantized.onnx", "tokenizer.json"):
            fetch_file(defaults.embedder, name)
        fetch_file(defaults.verifier, "model.safetensors")
        for name in ("config.json", "tokenizer.json"):
            (directory / name).write_bytes(fetch_file(defaults.verifier, name).read_bytes())
    except LocalEntryNotFoundError:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip("the models have not been downloaded; CI=true fetches them")
    Verifier(defaults.verifier, directory)
    next(directory.glob("*.onnx")).rename(directory / "model.onnx")
    yield directory
    (directory / "model.onnx").unlink()


async def enable_semantic_tier(cache_client, verifier, extra_config=""):
    """Enable the semantic tier, and return its status after it has loaded or failed."""
    cache_client.daemon.configure(f"[cache.semantic]\nenabled = true\nverifier = '{verifier}'\n{extra_config}")
    while (semantic := (await cache_client.call_admin_api())["semantic"])["state"] == "loading":  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    return semantic


def test_converted_verifier_matches_published_weights(verifier):
    """The expected values come from the unquantized weights."""
    score_entailment = Verifier(verifier, verifier).score_entailment
    assert score_entailment("A man is eating pizza", "A man eats something") == pytest.approx(0.971, abs=0.01)
    assert score_entailment("Delete the file", "Remove the file") == pytest.approx(0.991, abs=0.01)
    assert score_entailment("How do I stop a container?", "How do I kill a container?") == pytest.approx(
        0.027, abs=0.03
    )


def test_onnx_runtime_telemetry_is_disabled(verifier, tmp_path):
    """With telemetry enabled, ONNX Runtime writes a device id and an event queue under HOME."""
    script = "import sys, pathlib, acsd.replies.models as m; m.Verifier(*[pathlib.Path(sys.argv[1])] * 2)"
    subprocess.run([sys.executable, "-c", script, verifier], env={"HOME": str(tmp_path)}, check=True)
    assert list(tmp_path.iterdir()) == []


async def test_rephrasing_hits_only_when_rest_of_request_is_identical(cache_client, verifier):
    assert await enable_semantic_tier(cache_client, verifier, '[cache]\nscope = "temperature_zero"') == {
        "state": "serving",
        "error": None,
    }
    for stream in (False, True):
        assert await cache_client(ORIGINAL, stream=stream) is None
        body = cache_client.body
        assert (await cache_client(REPHRASED, stream=stream), cache_client.body) == ("semantic", body)
    assert (
        cache_client.daemon.query_rows("SELECT cost_usd FROM calls WHERE reply_cache = 'semantic'")
        == [{"cost_usd": 0}] * 2
    )

    image_message = make_user_message([{"type": "text", "text": REPHRASED}, {"type": "image", "url": "a"}])
    other_histories = [
        [make_system_message(), make_user_message(REPHRASED)],
        [make_user_message("Hello"), make_assistant_message("Hi"), make_user_message(REPHRASED)],
        [image_message],
    ]
    assert [await cache_client(messages) for messages in other_histories] == [None] * len(other_histories)
    no_cache = {"headers": {"cache-control": "no-cache"}}
    for variant in ({"key": "sk-other"}, {"model": "other"}, {"max_tokens": 9}, {"temperature": 1}, no_cache):
        assert await cache_client(REPHRASED, **variant) is None

    cache_client.provider.reply = make_tool_call("a") | {"content": "I will look."}
    for stream in (False, True):
        tiers = [
            await cache_client(text, tools=[make_tool_definition("bash")], stream=stream)
            for text in (ORIGINAL, REPHRASED, ORIGINAL)
        ]
        assert tiers == [None, None, "exact"]


async def test_near_misses_and_unusual_texts_reach_provider(chat_cache_client, verifier):
    await enable_semantic_tier(chat_cache_client, verifier)
    texts = [
        *("Schedule the backup to run daily at noon.", "Schedule the backup to run weekly at noon."),
        *("Write a bash script that backs up my photos.", "Run a bash script that backs up my photos."),
        *("Merge dev into main.", "Merge main into dev."),
        *("ช่วยลบไฟล์นี้", "ช่วยเปิดไฟล์นี้", "cut \ud83d", "please", "?", "a\0b", "; " * 199),
    ]
    assert [await chat_cache_client(text) for text in texts] == [None] * len(texts)


@pytest.mark.parametrize("setting", ["threshold", "verifier_threshold"])
async def test_each_threshold_can_reject_match(chat_cache_client, verifier, setting):
    await enable_semantic_tier(chat_cache_client, verifier, f"{setting} = 0.999")
    tiers = [
        await chat_cache_client(text)
        for text in (ORIGINAL, REPHRASED, f"Please, {ORIGINAL.lower().replace('unix', 'Unix')}")
    ]
    assert tiers == [None, None, "semantic"]


async def test_shadow_mode_counts_hits_without_serving(chat_cache_client, verifier):
    assert (await enable_semantic_tier(chat_cache_client, verifier, "shadow = true"))["state"] == "shadow"
    assert [await chat_cache_client(text) for text in (ORIGINAL, REPHRASED, ORIGINAL)] == [None, None, "exact"]
    stats = await chat_cache_client.call_admin_api()
    assert (stats["semanticHits"], stats["shadowHits"]) == (0, 1)


async def test_vectors_survive_restart_and_are_deleted_with_session(chat_cache_client, verifier):
    daemon = chat_cache_client.daemon
    await enable_semantic_tier(chat_cache_client, verifier)
    await chat_cache_client(ORIGINAL)
    await daemon.restart()
    await enable_semantic_tier(chat_cache_client, verifier)
    assert await chat_cache_client(REPHRASED) == "semantic"
    await daemon.services.databases.ledger.run(replies.delete_replies, "one", None)
    daemon.services.reply_storage.clear_memory()
    assert daemon.query_rows("SELECT * FROM reply_questions") == []
    assert await chat_cache_client(REPHRASED) is None


async def test_missing_model_is_reported_and_calls_succeed(chat_cache_client):
    semantic = await enable_semantic_tier(chat_cache_client, "./verifier", "embedder = './nowhere'")
    assert semantic["state"] == "failed"
    assert semantic["error"].startswith("cannot load ./nowhere: the directory has no onnx/")
    assert [await chat_cache_client(text) for text in (ORIGINAL, REPHRASED, ORIGINAL)] == [None, None, "exact"]
    assert "Set cache.semantic.embedder" in (await chat_cache_client.daemon.run_cli("cache", "stats")).text


async def test_missing_extra_is_reported_and_calls_succeed(chat_cache_client, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for module in ("acsd.replies.semantic_matcher", "acsd.replies.models"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    assert "`semantic` extra" in (await enable_semantic_tier(chat_cache_client, "./verifier"))["error"]
    await wait_until(lambda: "`semantic` extra" in caplog.text)
    assert [await chat_cache_client(text) for text in (ORIGINAL, REPHRASED, ORIGINAL)] == [None, None, "exact"]
