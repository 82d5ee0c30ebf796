"""Checks that docs/cli.md lists every command and option, and that every relative link in the manual resolves."""

import re

import click

from acsd.cli.main import main
from acsd.resources import get_resource_path

DOCS = get_resource_path("docs")


def iter_commands(group, path=""):
    for name, command in group.commands.items():
        if not isinstance(command, click.Group) or command.invoke_without_command:
            yield f"{path}{name}", command
        if isinstance(command, click.Group):
            yield from iter_commands(command, f"{path}{name} ")


def test_manual_lists_every_command_and_option():
    rows = [line.split("|") for line in (DOCS / "cli.md").read_text("utf-8").partition("## Routes")[0].splitlines()]
    cells = [[re.findall(r"`(.+?)`", cell) for cell in row[1:3]] for row in rows if len(row) > 3]
    documented = {name: set(options) for names, options in cells for name in names}
    actual = {
        name: {
            max(param.opts, key=len) for param in command.params if isinstance(param, click.Option) and not param.hidden
        }
        - {"--json"}
        for name, command in iter_commands(main)
        if not command.hidden
    }
    assert documented == actual


def test_manual_links_resolve_to_pages_and_headings():
    broken_links = []
    for page in [*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            text = target.read_text("utf-8") if anchor and target.exists() else ""
            headings = [
                re.sub(r"[^\w -]", "", title).strip().lower().replace(" ", "-")
                for title in re.findall(r"(?m)^#+ (.+)", text)
            ]
            if not target.exists() or (anchor and anchor not in headings):
                broken_links.append(f"{page.name}: {file}#{anchor}")
    assert not broken_links
