"""Database access for reports."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from acsd.config.schema import Config
from acsd.store.connection import Connection

P = ParamSpec("P")
T = TypeVar("T")


class QueryRunner(Protocol):
    """Runs a store query synchronously and returns its result."""

    def __call__(self, query: Callable[Concatenate[Connection, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...


@dataclass(frozen=True)
class ReportSource:
    """The inputs of a report. The two runners use different databases when albums are stored in memory only."""

    config: Config
    query_ledger: QueryRunner
    query_albums: QueryRunner


def make_query_runner(db: Connection) -> QueryRunner:
    """Return a QueryRunner that runs each query on `db` in the calling thread."""

    def run_query(query: Callable[Concatenate[Connection, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return query(db, *args, **kwargs)

    return run_query
