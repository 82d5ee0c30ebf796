"""The size of the history that each client holds, which a trim does not reduce."""

from typing import NamedTuple

from acsd.store.connection import Connection


class ClientHistory(NamedTuple):
    """The latest main call of a session."""

    agent: str
    session_key: str
    project: str
    model: str
    upstream: str
    client_tokens: int


def list_trimmed_histories(db: Connection, since: float, run_id: str | None, agent: str | None) -> list[ClientHistory]:
    """Return the sessions whose latest call after `since` was sent smaller than it arrived, newest first.

    `run_id` and `agent` are filters, unless they are None.
    """
    query = f"""SELECT {", ".join(ClientHistory._fields)} FROM calls WHERE client_tokens > input_tokens AND id IN (
                    SELECT max(id) FROM calls
                    WHERE started_at >= ? AND run_id = coalesce(?, run_id) AND agent = coalesce(?, agent)
                          AND lane = 'main' AND client_tokens IS NOT NULL
                    GROUP BY coalesce(nullif(session_key, ''), album))
                ORDER BY id DESC"""
    return list(map(ClientHistory._make, db.execute(query, (since, run_id, agent))))
