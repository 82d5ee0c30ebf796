"""Extends the caches that keep reports fast on a large database. Reports are complete without them."""

from acsd.reports.titles import fill_titles
from acsd.store import rollups, titles
from acsd.store.databases import Databases

TITLE_BATCH_SIZE = 50


async def update_report_caches(databases: Databases) -> None:
    """Cache new sums and titles in short transactions, between which calls can commit."""
    while await databases.ledger.run(rollups.add_rollup_batch):
        pass
    uncached = await databases.album_reader.run(titles.list_uncached_titles)
    for start in range(0, len(uncached), TITLE_BATCH_SIZE):
        batch = await databases.album_reader.run(fill_titles, uncached[start : start + TITLE_BATCH_SIZE])
        await databases.albums.run(titles.save_titles, batch)
