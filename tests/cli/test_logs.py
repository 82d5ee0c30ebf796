"""`acsd logs --follow` across rotations of the log."""

import pytest

from acsd.cli.commands.daemon import _LogPosition, _print_new_lines


@pytest.mark.parametrize("new_text", ["b\n", "a line that is longer than the old file\n"])
def test_follow_prints_each_line_once_across_a_rotation(tmp_path, capsys, new_text):
    path = tmp_path / "acsd.log"
    (tmp_path / "acsd.log.2").write_text("older\n")
    path.write_text("printed\nunread\n")
    position = _LogPosition(path.stat().st_ino, len("printed\n"))
    path.rename(tmp_path / "acsd.log.1")
    path.write_text(new_text)
    _print_new_lines(path, _print_new_lines(path, position))
    assert capsys.readouterr().out == f"unread\n{new_text}"
