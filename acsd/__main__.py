from acsd.cli.entry import run_cli

run_cli()
