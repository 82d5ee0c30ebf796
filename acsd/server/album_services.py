"""The objects that are bound to one album database. The daemon has a second set for ephemeral runs."""

from dataclasses import dataclass

from acsd.history.album_repository import AlbumRepository
from acsd.history.deletion import TextStore
from acsd.history.indexer import Indexer
from acsd.history.reply_storage import ReplyStorage
from acsd.operations import Operations
from acsd.proxy.pipeline import Pipeline
from acsd.store.databases import Databases


@dataclass(frozen=True)
class AlbumServices:
    """Everything that reads or writes conversation text."""

    databases: Databases
    repository: AlbumRepository
    indexer: Indexer
    reply_storage: ReplyStorage
    pipeline: Pipeline
    operations: Operations

    @property
    def text_store(self) -> TextStore:
        return TextStore(self.databases.albums, self.databases.album_reader, self.repository, self.reply_storage)
