"""The `cache` commands."""

import click

from acsd.cli.daemon_client import run_operation
from acsd.cli.formatting import format_usd
from acsd.cli.options import json_option
from acsd.cli.output import format_count, print_fields, print_json


@click.group(name="cache")
def cache_group() -> None:
    """Inspect or clear the reply cache."""


@cache_group.command(name="stats")
@json_option
def show_cache_stats(as_json: bool) -> None:
    """Show the reply cache's size, hit rate and savings."""
    stats = run_operation("cache_stats")
    if as_json:
        print_json(stats)
        return
    hit_rate, semantic = stats["hitRate"], stats["semantic"]
    print_fields(
        {
            "cache": f"on, scope {stats['scope']}, for {stats['ttlMinutes']:g} minutes" if stats["enabled"] else "off",
            "semantic": ": ".join(filter(None, [semantic["state"], semantic["error"]])),
            "replies": f"{stats['entries']:,}, in {stats['bytes'] / 1e6:,.1f} of {stats['maxBytes'] / 1e6:,g} MB",
            "hits": f"{stats['exactHits']:,} exact, {stats['semanticHits']:,} semantic",
            "misses": f"{stats['misses']:,}",
            "hit rate": None if hit_rate is None else f"{hit_rate:.0%}",
            "would-be hits": f"{stats['shadowHits']:,}" if stats["shadowHits"] else None,
            "saved": f"{format_usd(stats['savedUsd'])}, {stats['savedTokens']:,} tokens",
        }
    )


@cache_group.command(name="clear")
@json_option
def clear_cache(as_json: bool) -> None:
    """Delete all cached replies and reset the cache statistics. Spending is not cleared."""
    result = run_operation("cache_clear")
    if as_json:
        print_json(result)
    else:
        click.echo(f"Deleted {format_count(result['cleared'], 'stored reply', 'stored replies')}.")


COMMANDS: list[click.Command] = [cache_group]
