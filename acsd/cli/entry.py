"""The entry point of the `acsd` command."""

import sys


def run_cli() -> None:
    """Run the command in `sys.argv`. A plain `acsd statusline` skips importing click and the other commands."""
    if sys.argv[1:] == ["statusline"]:
        from acsd.cli.statusline import print_status_line

        print_status_line()
    else:
        from acsd.cli.main import main

        main()
