"""The command-line interface. Slow modules are imported lazily, by the command that needs them."""
