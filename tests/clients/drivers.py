"""Configures and starts each client, with a fresh home directory, an empty environment and a dummy key."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tomllib
from contextlib import asynccontextmanager, nullcontext, suppress

from acsd.launch.launch import merge_trees
from acsd.launch.setup_edits import APPLICABLE_SETUPS
from acsd.launch.setups import ALIASES
from tests.clients import installation
from tests.clients.script import DONE, SUB_REPORT, SUB_TASK
from tests.support.daemon import CommandResult
from tests.support.messages import MODEL, make_tool_output

KEY = "sk-dummy"
CLIENT_TIMEOUT_SECONDS = 600
LOG_TOKENS = 2500


class Driver:
    """Controls one client. Its initial base URL is the provider's, not acsd's."""

    environment = ()
    model = MODEL
    run_options = ()  # of `acsd run`
    sub_agent_calls = ()  # the tool calls that start a sub-agent and wait for it
    sub_agent_final_call = None  # the tool call with which a sub-agent must report
    shortens_results = False  # the client itself rewrites old tool results, which causes cache misses
    final_call = None  # the tool call that the client requires before it exits

    def __init__(self, home, daemon, provider_url):
        self.home, self.daemon, self.work_directory = home, daemon, home / "work"
        daemon.environ["PATH"] = installation.get_search_path()
        self.environ = daemon.environ | dict(self.environment) | {"OPENAI_API_KEY": KEY, "PROVIDER_API_KEY": KEY}
        (self.work_directory / "logs").mkdir(parents=True)
        subprocess.run(["git", "init", "-q", self.work_directory], check=True, env=self.environ)
        for number in range(60):
            (self.work_directory / f"logs/{number}").write_text(make_tool_output("harbour", number, LOG_TOKENS))
        (self.work_directory / "build").write_text('cat "logs/$1"')
        self.set_base_url(provider_url)

    async def send_prompt(self, text, resume=False, launch_mode="run", expects_success=True):
        """Run the client with the prompt `text`, check its exit code, and return the `CommandResult`.

        `launch_mode` is "run" to wrap the client in `acsd run`, or "direct" to start it as configured.
        """
        wrapper = [sys.executable, "-m", "acsd", "run", *self.run_options, "--"] if launch_mode == "run" else []
        result = await self.run_command(
            *wrapper, installation.find_executable(self.name), *self.build_arguments(text, resume)
        )
        assert (result.code == 0) == expects_success, result.text[-3000:]
        return result

    async def run_command(self, *command, name="client"):
        paths = self.home / f"{name}.log", self.home / f"{name}.errors"
        with paths[0].open("wb") as stdout, paths[1].open("wb") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            process = await asyncio.create_subprocess_exec(
                *command, env=self.environ, cwd=self.work_directory, start_new_session=True, **streams
            )
        try:
            await asyncio.wait_for(process.wait(), CLIENT_TIMEOUT_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        return CommandResult(process.returncode, paths[0].read_bytes(), paths[1].read_text())

    async def connect(self, *options):
        """Run `acsd connect --apply`, or follow the printed steps for a client that it cannot edit."""
        if ALIASES.get(self.name, self.name) in APPLICABLE_SETUPS:
            result = await self.run_acsd("connect", self.name, "--apply", *options)
            assert result.code == 0, result.text
            return
        steps = (await self.daemon.run_cli("connect", self.name, "--model", MODEL, "--json")).json()["steps"]
        for step in steps:
            file = (step["file"] or "").removeprefix("~/")
            if file.endswith(".json"):
                self.merge_settings(file, json.loads(step["text"]))
            elif file.endswith(".yaml"):
                self.write_file(file, (self.home / file).read_text() + step["text"])
            elif step["text"].startswith("export "):
                result = await self.run_command("sh", "-c", f"{step['text']}\nenv")
                self.environ |= dict(line.split("=", 1) for line in result.text.splitlines())
            elif step["text"].startswith(f"{self.name} "):
                command = step["text"].replace(self.name, str(installation.find_executable(self.name)), 1)
                assert (await self.run_command("sh", "-c", command)).code == 0

    async def run_acsd(self, *arguments):
        return await self.run_command(sys.executable, "-m", "acsd", *arguments, name="acsd")

    def write_file(self, file, text):
        (self.home / file).parent.mkdir(parents=True, exist_ok=True)
        (self.home / file).write_text(text)

    def merge_settings(self, file, settings):
        path = self.home / file
        self.write_file(file, json.dumps(merge_trees(json.loads(path.read_text()) if path.exists() else {}, settings)))

    def enable_sub_agents(self):
        return nullcontext()

    def is_agent_request(self, upstream_request):
        """Return whether `upstream_request` is an agent turn, as opposed to an auxiliary call such as a title."""
        return bool(upstream_request.body.get("tools"))

    def format_summary(self, text):
        return text

    def build_recall_call(self, arguments):
        return "mcp__acsd__recall", arguments


class Claude(Driver):
    name = "claude"
    model = "claude-sonnet-5"
    environment = (("DISABLE_AUTOUPDATER", "1"), ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"))
    sub_agent_calls = (("Agent", {"description": "Count", "prompt": SUB_TASK, "subagent_type": "general-purpose"}),)

    def set_base_url(self, url):
        env = {"ANTHROPIC_BASE_URL": url.removesuffix("/v1"), "ANTHROPIC_API_KEY": KEY}
        self.merge_settings(".claude/settings.json", {"env": env})

    def set_compaction_threshold(self, tokens):
        self.environ["CLAUDE_CODE_AUTO_COMPACT_WINDOW"] = "100000"
        self.environ["CLAUDE_AUTOCOMPACT_PCT_OVERRIDE"] = str(tokens // 800)

    def build_arguments(self, text, resume):
        options = ["--permission-mode", "default", "--allowedTools", "Bash(cat *)", "Bash(grep *)", "Bash(sh *)"]
        return [*options, *(["--model", self.model] if self.model else []), *["-c"] * resume, "-p", text]

    def build_shell_call(self, command):
        return "Bash", {"command": command}

    def format_summary(self, text):
        return f"<summary>{text}</summary>"


class Codex(Driver):
    name = "codex"
    model = None
    sandbox_options = ("--sandbox", "danger-full-access")
    sub_agent_calls = (
        ("spawn_agent", {"task_name": "count", "message": SUB_TASK}, "collaboration"),
        ("wait_agent", {"timeout_ms": 60_000}, "collaboration"),
    )

    def set_base_url(self, url):
        (self.home / ".codex").mkdir(exist_ok=True)
        (self.home / ".codex/config.toml").write_text(
            "check_for_update_on_startup = false\nanalytics.enabled = false\n"
            'features.plugins = false\nfeatures.apps = false\nmodel_provider = "scripted"\n'
            f'[model_providers.scripted]\nname = "Scripted"\nbase_url = "{url}"\nenv_key = "OPENAI_API_KEY"\n'
        )

    def use_built_in_provider(self):
        path = self.home / ".codex/config.toml"
        path.write_text(path.read_text().replace('model_provider = "scripted"\n', ""))
        self.environ["CODEX_API_KEY"] = KEY

    def use_default_sandbox(self):
        """The sandbox does not start if HOME is under the temporary directory, so the latter is moved."""
        (self.home / "tmp").mkdir()
        self.sandbox_options, self.environ["TMPDIR"] = (), str(self.home / "tmp")

    def add_toml_settings(self, text):
        path = self.home / ".codex/config.toml"
        path.write_text(f"{path.read_text()}\n{text}" if text.startswith("[") else f"{text}\n{path.read_text()}")
        tomllib.loads(path.read_text())

    def set_compaction_threshold(self, tokens):
        self.add_toml_settings(f"model_auto_compact_token_limit = {tokens}")

    def build_arguments(self, text, resume):
        options = [*self.sandbox_options, *(["--model", self.model] if self.model else [])]
        return ["exec", *options, *["resume", "--last"] * resume, text]

    def build_shell_call(self, command):
        return "exec_command", {"cmd": command, "yield_time_ms": 30_000, "login": False}

    def build_recall_call(self, arguments):
        return "recall", arguments, "mcp__acsd"

    def is_agent_request(self, upstream_request):
        return True


class Opencode(Driver):
    name = "opencode"
    environment = (
        *(
            (f"OPENCODE_DISABLE_{part}", "1")
            for part in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
        ),
        ("npm_config_offline", "true"),
    )
    sub_agent_calls = (("task", {"description": "Count", "prompt": SUB_TASK, "subagent_type": "general"}),)

    def set_base_url(self, url):
        self._configure_provider(
            {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": url, "apiKey": KEY}}, 1_000_000
        )

    def set_compaction_threshold(self, tokens):
        self._configure_provider({}, tokens + 4000)

    def _configure_provider(self, provider, window):
        provider |= {"models": {MODEL: {"limit": {"context": window, "output": 4000}}}}
        self.merge_settings(
            ".config/opencode/opencode.json", {"provider": {"scripted": provider}, "model": f"scripted/{MODEL}"}
        )

    def build_arguments(self, text, resume):
        return ["run", *["-c"] * resume, text]

    def build_shell_call(self, command):
        return "bash", {"command": command, "description": "Look"}

    def build_recall_call(self, arguments):
        return "acsd_recall", arguments


class Opencode2(Opencode):
    name = "opencode2"
    sub_agent_calls = (("subagent", {"description": "Count", "prompt": SUB_TASK, "agent": "general"}),)

    async def send_prompt(self, text, resume=False, launch_mode="run", expects_success=True):
        """Without `acsd run`, --standalone keeps the test from leaving a background server."""
        self._options = ["--standalone"] * (launch_mode == "direct")
        return await super().send_prompt(text, resume, launch_mode, expects_success)

    def build_arguments(self, text, resume):
        return ["run", *self._options, *["-c"] * resume, text]

    def build_shell_call(self, command):
        return "shell", {"command": command}

    def format_summary(self, text):
        return f"## Objective\n- {text}"


class Gemini(Driver):
    name = "gemini"
    model = "gemini-2.5-pro"
    environment = (("GEMINI_API_KEY", KEY), ("GEMINI_CLI_TRUST_WORKSPACE", "true"))
    sub_agent_calls = (("invoke_agent", {"agent_name": "generalist", "prompt": SUB_TASK}),)
    shortens_results = True
    sub_agent_final_call = ("complete_task", {"result": {"response": SUB_REPORT}})

    def set_base_url(self, url):
        self.write_file(".gemini/.env", f"GOOGLE_GEMINI_BASE_URL={url.removesuffix('/v1')}\n")
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "privacy": {"usageStatisticsEnabled": False},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "model": {"disableLoopDetection": True},
        }
        self.merge_settings(".gemini/settings.json", settings)

    def set_compaction_threshold(self, tokens):
        self.merge_settings(".gemini/settings.json", {"model": {"compressionThreshold": tokens / 2**20}})

    def build_arguments(self, text, resume):
        return ["--yolo", "--model", self.model, *["--resume", "latest"] * resume, "-p", text]

    def build_shell_call(self, command):
        return "run_shell_command", {"command": command}

    def build_recall_call(self, arguments):
        """`acsd run` cannot add an MCP server to Gemini CLI, so stubs name the command."""
        return self.build_shell_call(f"acsd recall {arguments['id']}")

    def format_summary(self, text):
        return f"<state_snapshot>{text}</state_snapshot>"


class Pi(Driver):
    name = "pi"
    environment = (("PI_OFFLINE", "1"), ("PI_TELEMETRY", "0"))

    def set_base_url(self, url, api="openai-completions"):
        models = [{"id": MODEL, "contextWindow": 1_000_000, "maxTokens": 4000}]
        provider = {"baseUrl": url, "api": api, "apiKey": KEY, "models": models}
        self.merge_settings(".pi/agent/models.json", {"providers": {"scripted": provider}})
        self.merge_settings(".pi/agent/settings.json", {"defaultProvider": "scripted", "defaultModel": MODEL})

    def set_compaction_threshold(self, tokens):
        self.merge_settings(".pi/agent/settings.json", {"compaction": {"reserveTokens": 1_000_000 - tokens}})

    def build_arguments(self, text, resume):
        return ["-p", *["-c"] * resume, text]

    def build_shell_call(self, command):
        return "bash", {"command": command}


class OpenClaw(Driver):
    """`acsd run` does not support OpenClaw, so this driver uses `acsd connect` in its place."""

    name = "openclaw"
    environment = tuple((f"OPENCLAW_{name}", "1") for name in ("OFFLINE", "NO_AUTO_UPDATE", "DISABLE_BONJOUR"))
    sub_agent_calls = (("tool_call", {"id": "sessions_spawn", "args": {"task": SUB_TASK}}),)
    _config_file = ".openclaw/openclaw.json"
    _window = None
    _has_gateway = False

    def set_base_url(self, url):
        offline_settings = {"plugins": {"enabled": False}, "models": {"catalogRefresh": {"enabled": False}}}
        self.merge_settings(
            self._config_file, offline_settings | {"logging": {"file": str(self.home / "openclaw.log")}}
        )
        self.merge_settings(self._config_file, {"agents": {"defaults": {"workspace": str(self.work_directory)}}})
        models = [{"id": MODEL, "name": MODEL, "contextWindow": 1_000_000, "maxTokens": 4000}]
        provider = {"baseUrl": url, "api": "openai-completions", "apiKey": KEY, "models": models}
        self.merge_settings(self._config_file, {"models": {"providers": {"scripted": provider}}})
        self.merge_settings(self._config_file, {"agents": {"defaults": {"model": {"primary": f"scripted/{MODEL}"}}}})

    def set_compaction_threshold(self, tokens):
        self._window = tokens + 20_000

    async def _add_acsd_provider(self):
        await self.connect("--model", MODEL)
        if self._window:
            settings = json.loads((self.home / self._config_file).read_text())
            settings["models"]["providers"]["acsd"]["models"][0] |= {"contextWindow": self._window, "maxTokens": 4000}
            self.merge_settings(self._config_file, settings)

    async def send_prompt(self, text, resume=False, launch_mode="run"):
        if launch_mode == "run" and not self._has_gateway:
            await self._add_acsd_provider()
        return await super().send_prompt(text, resume, "direct")

    @asynccontextmanager
    async def enable_sub_agents(self):
        """Run the OpenClaw gateway, which sub-agents require."""
        await self._add_acsd_provider()
        self.merge_settings(
            self._config_file, {"gateway": {"mode": "local", "bind": "loopback", "auth": {"token": KEY}}}
        )
        log = self.home / "gateway.log"
        gateway = asyncio.create_task(
            self.run_command(installation.find_executable(self.name), "gateway", "run", name="gateway")
        )
        while not gateway.done() and not (log.exists() and "[gateway] ready" in log.read_text()):
            await asyncio.wait([gateway], timeout=0.2)
        self._has_gateway = True
        try:
            yield
        finally:
            gateway.cancel()
            await asyncio.wait([gateway])

    def build_arguments(self, text, resume):
        return ["agent", *([] if self._has_gateway else ["--local"]), "--agent", "main", "-m", text]

    def build_shell_call(self, command):
        return "exec", {"command": command, "yieldMs": 60_000}

    def build_recall_call(self, arguments):
        return "tool_call", {"id": "acsd__recall", "args": arguments}


class Qwen(Driver):
    name = "qwen"

    def set_base_url(self, url):
        self.environ |= {"OPENAI_BASE_URL": url, "OPENAI_MODEL": MODEL}
        settings = {
            "security": {"auth": {"selectedType": "openai"}},
            "privacy": {"usageStatisticsEnabled": False},
            "general": {"enableAutoUpdate": False},
            "memory": {"enableManagedAutoMemory": False},
        }
        self.merge_settings(".qwen/settings.json", settings)

    def build_arguments(self, text, resume):
        return ["--yolo", *["-c"] * resume, "-p", text]

    def build_shell_call(self, command):
        return "run_shell_command", {"command": command}


class Aider(Driver):
    name = "aider"
    environment = (("LITELLM_LOCAL_MODEL_COST_MAP", "True"),)

    def set_base_url(self, url):
        (self.home / ".aider.conf.yml").write_text(f"openai-api-base: {url}\nmodel: openai/{MODEL}\n")

    async def connect(self):
        (self.home / ".aider.conf.yml").unlink()
        await super().connect()

    def build_arguments(self, text, resume):
        quiet_options = [
            "--no-check-update",
            "--analytics-disable",
            "--no-show-model-warnings",
            "--no-show-release-notes",
        ]
        return [*quiet_options, "--yes-always", "--no-git", "--message", text]

    def is_agent_request(self, upstream_request):
        return True


class Mini(Driver):
    name = "mini"
    environment = (*Aider.environment, ("MSWEA_CONFIGURED", "1"), ("MSWEA_COST_TRACKING", "ignore_errors"))
    final_call = ("bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"})

    def set_base_url(self, url):
        self.write_file(".config/mini-swe-agent/.env", f"OPENAI_API_BASE='{url}'\nMSWEA_MODEL_NAME='openai/{MODEL}'\n")

    def build_arguments(self, text, resume):
        return ["-t", text, "-y", "--exit-immediately"]


class Hermes(Driver):
    name = "hermes"

    def set_base_url(self, url):
        offline_settings = (
            "model_catalog: {enabled: false}\nsecurity: {tirith_enabled: false, allow_lazy_installs: false}\n"
        )
        self.write_file(".hermes/config.yaml", offline_settings)

    def build_arguments(self, text, resume):
        return ["chat", "-Q", "-t", "terminal,file", "-q", text]


class Cline(Driver):
    name = "cline"
    environment = (("CLINE_NO_AUTO_UPDATE", "1"), ("CLINE_TELEMETRY_DISABLED", "1"))
    final_call = ("submit_and_exit", {"summary": DONE, "verified": True})

    def set_base_url(self, url):
        """Do nothing: Cline is configured only through `acsd connect`."""

    def build_arguments(self, text, resume):
        return [text]


DRIVERS = {driver.name: driver for driver in (*Driver.__subclasses__(), Opencode2)}
