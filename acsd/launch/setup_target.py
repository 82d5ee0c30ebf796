"""The inputs and the result of a client's persistent setup."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from acsd.config.document import Tree
from acsd.config.schema import Config
from acsd.launch.edits import Edit
from acsd.launch.launch import MCP_NAME, AcsdCommand

MAX_OUTPUT_TOKENS = 16_384
MODEL_PLACEHOLDER = "MODEL"


@dataclass(frozen=True)
class SetupStep:
    """One instruction, `do`, and the `text` to enter. The field names are JSON keys."""

    do: str
    text: str = ""
    file: str | None = None  # the file that `text` is merged into


@dataclass
class Setup:
    """The edits that `--apply` makes, and the steps that are left to the user."""

    edits: list[Edit] = field(default_factory=list)
    steps: list[SetupStep] = field(default_factory=list)
    names_model: bool = True  # defines a new provider in the client, so it needs --model and an upstream in acsd


@dataclass(frozen=True)
class SetupTarget:
    """The values that a client's setup needs."""

    url: str  # acsd's URL, without /v1
    config: Config
    config_file: Path
    upstream: str | None  # --upstream
    model: str
    window_tokens: int
    key_variable: str | None  # None if the client does not need to send an API key
    acsd: AcsdCommand
    sets_status_line: bool
    environ: Mapping[str, str]
    read_tree: Callable[[Path], Tree]  # reads a file as it was before acsd edited it

    @property
    def base_url(self) -> str:
        return f"{self.url}/v1"

    @property
    def mcp_servers(self) -> Tree:
        return {MCP_NAME: self.acsd.mcp_entry}

    def format_key_reference(self, template: str) -> str:
        """Return the client's variable syntax `template` with % replaced by `key_variable`, or else "unused"."""
        return template.replace("%", self.key_variable) if self.key_variable else "unused"
