import logging

from acsd.daemon.log_setup import open_log


def test_log_escapes_messages_and_tracebacks(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    text = "a\x1b[2J\r\u202e\n2027-01-01 00:00:00 ERROR forged"
    with open_log(tmp_path / "acsd.log", to_terminal=False):
        logging.getLogger("acsd").error("model %s", text, exc_info=ValueError(text))
    first_line, *traceback_lines = (tmp_path / "acsd.log").read_bytes().decode().removesuffix("\n").split("\n")
    assert first_line.isprintable() and first_line.endswith("ERROR forged")
    assert traceback_lines and all(line.isprintable() and line.startswith("    ") for line in traceback_lines)
