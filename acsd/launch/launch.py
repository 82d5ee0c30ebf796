"""The description of a process to launch, and helpers that read clients' settings."""

import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from acsd.config.document import Tree
from acsd.errors import UserError
from acsd.launch.file_formats import get_file_format, parse_json

MCP_NAME = "acsd"


@dataclass(frozen=True)
class AcsdCommand:
    """The command and environment with which a client starts acsd, for its MCP server and its hooks."""

    command: list[str]
    env: dict[str, str]

    @property
    def mcp_entry(self) -> Tree:
        """The configuration entry of `acsd mcp`, in the format that most clients use."""
        entry = {"command": self.command[0], "args": [*self.command[1:], "mcp"]}
        return entry | ({"env": self.env} if self.env else {})

    def format_shell_command(self, *arguments: str) -> str:
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " ".join([*assignments, shlex.join([*self.command, *arguments])])


@dataclass
class Launch:
    """A process to launch. Preparers modify `arguments` and `environ`, and write files only in `temp_directory`."""

    program: list[str]  # the program's name, after any package runner
    arguments: list[str]
    environ: dict[str, str]
    temp_directory: Path  # private, and removed when the run ends
    register_upstream: Callable[[str], str]  # maps a provider's base URL to its acsd URL, without /v1
    registration_url: str  # with the run's settings as its query, for a process that registers providers by itself
    token_file: Path
    upstream: str | None  # --upstream, which overrides the program's provider
    access_token: str | None
    acsd: AcsdCommand
    offers_mcp: bool
    has_blocking_budget: bool
    notes: list[str] = field(default_factory=list)
    bypass_reasons: list[str] = field(default_factory=list)  # why model calls would not pass through acsd

    def get_proxy_url(self, base_url: str) -> str:
        """Register `base_url`, or `upstream` if it is set, and return its acsd URL, without /v1."""
        return self.register_upstream(self.upstream or base_url)

    def write_temp_file(self, name: str, text: str) -> Path:
        path = self.temp_directory / name
        path.write_text(text, encoding="utf-8")
        return path

    def get_option_values(self, *options: str) -> list[str]:
        return [value for _, value in self._find_options(options)]

    def pop_option(self, option: str) -> list[str]:
        """Remove every occurrence of `option` from `arguments`, and return the values."""
        matches = self._find_options((option,))
        for span, _ in reversed(matches):
            del self.arguments[span]
        return [value for _, value in matches]

    def has_flag(self, flag: str) -> bool:
        return flag in self.arguments[: self._end_of_options]

    def append_options(self, *options: str) -> None:
        """Insert `options` after the user's options, which they override, and before any `--`."""
        self.arguments[self._end_of_options : self._end_of_options] = options

    @property
    def _end_of_options(self) -> int:
        return [*self.arguments, "--"].index("--")

    def _find_options(self, options: tuple[str, ...]) -> list[tuple[slice, str]]:
        """Return the argument slice and value of each `--option value`, `--option=value` or `-ovalue`."""
        matches, arguments = [], self.arguments[: self._end_of_options]
        for index, argument in enumerate(arguments):
            name, equals, value = argument.partition("=")
            if argument in options and index + 1 < len(arguments):
                matches.append((slice(index, index + 2), arguments[index + 1]))
            elif equals and name in options:
                matches.append((slice(index, index + 1), value))
            elif argument[:2] in options and argument[2:]:
                matches.append((slice(index, index + 1), argument[2:]))
        return matches


def is_enabled(value: object) -> bool:
    """Return whether the value of a client's environment variable means true."""
    return str(value).lower() in ("1", "true", "yes", "on")


def read_text(path: Path) -> str:
    """Return the text of a client's file, or "" if it does not exist. Raise UserError if it is unreadable."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    except OSError as error:
        raise UserError(f"cannot read {path}, which may name the provider: {error.strerror}") from None


def read_settings(path: Path) -> Tree:
    return parse_settings(read_text(path), str(path), get_file_format(path).parse)


def parse_settings(text: str, source: str, parse: Callable[[str], Any] = parse_json) -> Tree:
    """Parse `text`, which was read from `source`.

    Raise UserError if it is invalid: ignoring the settings could send an API key to the wrong provider.
    """
    try:
        tree = parse(text) if text.strip() else {}
    except ValueError as error:
        raise UserError(f"cannot parse {source}: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{source} must contain one JSON object")
    return tree


def read_assignments(paths: Iterable[Path]) -> dict[str, str]:
    """Return the variables assigned in `paths`. Later files override earlier ones."""
    return parse_assignments("\n".join(map(read_text, paths)))


def parse_assignments(text: str) -> dict[str, str]:
    """Parse `NAME=value` (.env or a YAML list) and `name: value` (YAML). URLs contain no spaces or quotes."""
    return dict(
        re.findall(r"""(?m)^[ \t]*(?:export +|- +|set-env: *\[? *)?["']?([\w-]+) *[=:] *["']?([^\s"'#\]]+)""", text)
    )


def get_table(tree: Tree, *path: str) -> Tree:
    """Return the nested table at `path`, or {} if there is none."""
    for name in path:
        tree = value if isinstance(value := tree.get(name), dict) else {}
    return tree


def merge_trees(*trees: Tree) -> Tree:
    """Merge `trees` recursively. Later values override earlier ones."""
    result: Tree = {}
    for tree in trees:
        for name, value in tree.items():
            result[name] = merge_trees(get_table(result, name), value) if isinstance(value, dict) else value
    return result


def find_project_root() -> Path:
    """Return the root of the enclosing Git repository, or else the working directory."""
    working_directory = Path.cwd()
    return next(
        (directory for directory in (working_directory, *working_directory.parents) if (directory / ".git").exists()),
        working_directory,
    )
