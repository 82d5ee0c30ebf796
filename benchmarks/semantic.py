"""Measure how often the semantic tier would answer one message of a pair with the reply to the other.

    python -m benchmarks.semantic PAIRS.jsonl...

Each line of a file is an object with the messages `a` and `b`, and `same`: whether one answer serves both.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

import click

from acsd.cli.options import json_option
from acsd.cli.output import print_json
from acsd.config.replies import SemanticSettings
from acsd.errors import UserError
from acsd.escaping import escape_unprintable
from acsd.replies.semantic_matcher import SemanticMatcher

DEFAULTS = SemanticSettings()


def read_pairs(path: Path) -> list[tuple[str, str, bool]]:
    pairs = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            match json.loads(line) if line.strip() else None:
                case {"a": str(first), "b": str(second), "same": bool(same)}:
                    pairs.append((first, second, same))
                case _ if line.strip():
                    raise ValueError("expected an object with the strings `a` and `b` and the boolean `same`")
        except ValueError as error:
            raise click.ClickException(f"{path}, line {number}: {error}") from None
    return pairs


def evaluate_pairs(matcher: SemanticMatcher, settings: SemanticSettings, pairs: list[tuple[str, str, bool]]) -> dict:
    served, seconds = [], []
    for first, second, same in pairs:
        stored = matcher.embed_query(first)
        started = time.thread_time()
        query = matcher.embed_query(second)
        if stored and query and matcher.find_match(query, [(first, stored.vector)], settings) is not None:
            served.append((first, second, same))
        seconds.append(time.thread_time() - started)
    return {
        "same": sum(same for *_, same in pairs),
        "sameServed": sum(same for *_, same in served),
        "different": sum(not same for *_, same in pairs),
        "wronglyServed": [texts for *texts, same in served if not same],
        "medianCpuMs": 1000 * statistics.median(seconds or [0]),
        "longestCpuMs": 1000 * max(seconds, default=0),
    }


def format_ratio(count: int, total: int) -> str:
    return f"{count} of {total} ({count / (total or 1):.1%})"


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--threshold", type=click.FloatRange(0, 1, min_open=True), default=DEFAULTS.threshold)
@click.option("--verifier-threshold", type=click.FloatRange(0, 1, min_open=True), default=DEFAULTS.verifier_threshold)
@click.option("--embedder", default=DEFAULTS.embedder)
@click.option("--verifier", default=DEFAULTS.verifier)
@json_option
def main(files: tuple[Path, ...], as_json: bool, **options: object) -> None:
    settings, pairs_by_file = SemanticSettings.model_validate(options), {str(path): read_pairs(path) for path in files}
    with tempfile.TemporaryDirectory() as converted_directory:
        try:
            matcher = SemanticMatcher(settings, Path.cwd(), Path(converted_directory))
        except UserError as error:
            raise click.ClickException(str(error)) from None
    results = {name: evaluate_pairs(matcher, settings, pairs) for name, pairs in pairs_by_file.items()}
    if as_json:
        print_json(results)
        return
    for name, result in results.items():
        click.echo(name)
        click.echo(f"  same, served       {format_ratio(result['sameServed'], result['same'])}")
        click.echo(f"  different, served  {format_ratio(len(result['wronglyServed']), result['different'])}")
        for texts in result["wronglyServed"]:
            click.echo(f"    {escape_unprintable(' | '.join(texts))}")
        click.echo(f"  CPU a lookup       {result['medianCpuMs']:.1f} ms, at most {result['longestCpuMs']:.1f} ms")


if __name__ == "__main__":
    main()
