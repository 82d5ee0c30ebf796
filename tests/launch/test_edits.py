"""Tests that edits of settings files change one value, and that undoing them restores the text."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acsd.errors import UserError
from acsd.launch.edits import Edit, apply_edit, is_in_effect, parse_text, undo_edit

JSON, TOML, ENV = Path("settings.json"), Path("config.toml"), Path(".env")
EDITS = {
    JSON: [
        Edit(JSON, ("env", "URL"), "http://acsd"),
        Edit(JSON, ("env", "FLAG"), "1"),
        Edit(JSON, ("hooks", "start"), {"command": 'say "é"'}, is_item=True),
    ],
    TOML: [Edit(TOML, ("url",), "http://acsd"), Edit(TOML, ("servers", "acsd"), {"args": ["mcp"], "env": {"A": "b"}})],
    ENV: [Edit(ENV, ("URL",), "http://acsd")],
}
SAMPLES = [
    (JSON, ""),
    (JSON, "{}"),
    (JSON, '{"env":{"KEY":"sk-secret","URL":"http://old"},"hooks":{"start":[]}}'),
    (JSON, '{\r\n\t"env": {},\r\n\t"hooks": {"start": [1, {"a": [","]}]}\r\n}\r\n'),
    (JSON, "// top, {\n{ // first\n  env: {URL: 'http://old', /* , */ KEY: 'sk-secret',},\n  n: -1.5e3,\n}\n"),
    (TOML, ""),
    (TOML, 'key = "sk-secret"'),
    (TOML, "# top\nurl = 'http://old'  # ours\n\n[servers.mine]\nkey = 'sk-secret'\n\n# last\n[z]\n"),
    (TOML, "[servers.a]\r\nx = 1\r\n[other]\r\nkey = 'sk-secret'\r\n[servers.b]\r\nx = 2\r\n"),
    (TOML, "servers = {mine = {x = 1}}\n"),
    (ENV, "KEY=sk-secret"),
    (ENV, '# top\nexport URL="http://old" # ours\nKEY=sk-secret\n'),
]


def apply_edits(file, text):
    records = []
    for edit in EDITS[file]:
        text, record = apply_edit(text, edit)
        records.append(record)
    assert all(is_in_effect(parse_text(file, text), edit) for edit in EDITS[file])
    return text, records


def undo_edits(file, text, records):
    for record in reversed(records):
        text = undo_edit(file, text, record)
    return text


@pytest.mark.parametrize(("file", "original"), SAMPLES)
def test_undo_restores_exact_text_without_storing_other_values(file, original):
    text, records = apply_edits(file, original)
    assert "sk-secret" not in json.dumps(records)
    assert [apply_edit(text, edit) for edit in EDITS[file]] == [(text, None)] * len(records)
    assert undo_edits(file, text, records) == original


@given(
    st.dictionaries(st.text('ab,{"', max_size=2), st.recursive(st.text("],/*\\") | st.integers(), st.lists)),
    st.sampled_from([None, 0, 4, "\t"]),
)
def test_undo_keeps_values_added_when_client_rewrites_json(additions, indent):
    text, records = apply_edits(JSON, '{"model": "m"}')
    settings = json.loads(text)
    settings["env"] |= additions
    settings["hooks"]["start"].insert(0, "mine")
    restored = undo_edits(JSON, json.dumps(settings, indent=indent, sort_keys=True), records)
    assert json.loads(restored) == {"model": "m", "hooks": {"start": ["mine"]}} | (
        {"env": additions} if additions else {}
    )


def test_undo_keeps_later_toml_edits_and_changed_values():
    text, records = apply_edits(TOML, "# top\nurl = 'http://old'\n")
    text = text.replace("http://acsd", "http://new").replace("args =", "args   =") + "\n[mine] # later\nx = 1\n"
    restored = undo_edits(TOML, text, records)
    assert parse_text(TOML, restored) == {"url": "http://new", "mine": {"x": 1}}
    assert "# top" in restored and "# later" in restored


@pytest.mark.parametrize("text", ['{"env": 1}', '{"hooks": {"start": {}}}', '{"env": ', "[]"])
def test_apply_rejects_invalid_settings(text):
    with pytest.raises(UserError, match=r"settings\.json"):
        apply_edits(JSON, text)
