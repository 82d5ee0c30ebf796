"""Replay a trace with its pauses on the demo's provider, whose cache expires and whose reasoning is bound."""

import logging
import socket
import tempfile
from pathlib import Path

import orjson

from acsd.config.live import LiveFile
from acsd.config.loading import ConfigSources
from acsd.config.state_directory import StateDirectory
from acsd.daemon.main import open_daemon
from acsd.demo import play
from acsd.demo.agent import CALL_INTERVAL_SECONDS, ScriptedCall
from acsd.wire.content import list_parts


def convert_trace(trace):
    """Return the Messages calls of `trace`. Its optional `times` has each message's time, in seconds."""
    messages = trace["messages"]
    times = trace.get("times") or range(0, len(messages) * CALL_INTERVAL_SECONDS, CALL_INTERVAL_SECONDS)
    calls, input_blocks, previous_time = [], [], times[0]
    for index, message in enumerate(messages):
        blocks = list_parts(message.get("content"))
        if message["role"] == "tool":
            input_blocks.append(
                {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            )
        elif message["role"] != "assistant":
            input_blocks += blocks
        else:
            blocks = [*blocks, *map(convert_tool_call, message.get("tool_calls") or [])]
            if input_blocks and blocks:
                calls.append(ScriptedCall(max(0, times[index - 1] - previous_time), input_blocks, blocks))
                input_blocks, previous_time = [], times[index - 1]
            elif calls:
                calls[-1].reply_blocks.extend(blocks)
    return calls


def convert_tool_call(call):
    function = call["function"]
    return {
        "type": "tool_use",
        "id": call["id"],
        "name": function["name"],
        "input": orjson.loads(function["arguments"]),
    }


async def replay_calls(calls, configuration):
    """Return the result of `play_session` for `calls`, through a new daemon with the extra TOML `configuration`."""
    logging.getLogger("acsd").setLevel(logging.ERROR)
    with (
        tempfile.TemporaryDirectory() as path,
        socket.create_server(("127.0.0.1", 0)) as provider_socket,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        sources = ConfigSources({"ACS_CONFIG": f"{path}/config.toml", "ACS_STATE_DIR": f"{path}/state"})
        sources.path.write_text(play.render_config(provider_socket) + configuration)
        directory = StateDirectory(Path(path, "state"))
        directory.ensure_exists()
        async with open_daemon(sources, LiveFile(sources.path, sources.load_config), directory, listener) as daemon:
            url, keep_alive = play.get_socket_url(listener), daemon.services.pipeline.keep_alive
            return await play.play_session(calls, provider_socket, url, keep_alive, lambda: None)
