"""config.example.toml is the reference for every setting, so it must match the code."""

import re
import tomllib
import typing

from pydantic import BaseModel

from acsd.config.presets import PRESETS
from acsd.config.schema import Config
from acsd.resources import get_resource_path

EXAMPLE_TEXT = get_resource_path("config.example.toml").read_text("utf-8")
UNCOMMENTED_EXAMPLE = tomllib.loads(re.sub(r"(?m)^# ", "", EXAMPLE_TEXT))


def iter_sections(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
        for field in annotation.model_fields.values():
            yield from iter_sections(field.annotation)
    for argument in typing.get_args(annotation):
        yield from iter_sections(argument)


def iter_leaves(tree, path=()):
    for key, value in tree.items():
        yield from iter_leaves(value, (*path, key)) if isinstance(value, dict) else [((*path, key), value)]


def test_example_config_sets_no_values():
    assert tomllib.loads(EXAMPLE_TEXT) == {}


def test_example_config_documents_every_key():
    documented = {key for path, _ in iter_leaves(UNCOMMENTED_EXAMPLE) for key in path}
    assert {key for section in iter_sections(Config) for key in section.model_fields} <= documented


def test_example_config_is_valid_and_matches_defaults():
    documented = dict(iter_leaves(Config.model_validate(UNCOMMENTED_EXAMPLE).model_dump()))
    defaults = {path: value for path, value in iter_leaves(Config().model_dump()) if value is not None}
    assert {path: documented[path] for path in defaults} == defaults


def test_manual_lists_every_preset():
    manual = get_resource_path("docs/configuration.md").read_text("utf-8")
    assert all(f"| `{name}` | `{preset.base_url}` |" in manual for name, preset in PRESETS.items())
