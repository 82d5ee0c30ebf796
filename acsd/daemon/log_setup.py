"""The daemon's log handlers. A thread formats and writes the records, so no reply waits for the disk."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import QueueHandler, QueueListener, RotatingFileHandler
from pathlib import Path
from queue import SimpleQueue

from acsd.errors import UserError
from acsd.escaping import escape_unprintable

MAX_LOG_BYTES = 8 << 20
LOG_BACKUP_COUNT = 2
BATCH_DELAY_SECONDS = 0.02


@contextmanager
def open_log(path: Path, to_terminal: bool) -> Iterator[None]:
    """Send log records to `path`, and to standard error if `to_terminal`. Raise UserError if `path` is unwritable."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file_handler = _LogFileHandler(path, "a", MAX_LOG_BYTES, LOG_BACKUP_COUNT, "utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"cannot write the log {path}: {error.strerror}") from None
    handlers: list[logging.Handler] = [file_handler, *([logging.StreamHandler(sys.stderr)] if to_terminal else [])]
    for handler in handlers:
        handler.setFormatter(_EscapingFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    # No format uses the caller, thread or process of a record. Collecting them takes a third of its time.
    logging._srcfile, logging.logThreads, logging.logProcesses, logging.logMultiprocessing = None, False, False, False
    queue: SimpleQueue[logging.LogRecord] = SimpleQueue()
    logging.basicConfig(level=logging.INFO, handlers=[_UnformattedQueueHandler(queue)])
    logging.getLogger("aiohttp.server").addFilter(_redact_malformed_request)
    listener = _BatchingQueueListener(queue, *handlers)
    listener.start()
    try:
        yield
    finally:
        listener.stop()


class _EscapingFormatter(logging.Formatter):
    """Escapes every record, so that a client's text can neither forge a log line nor control a terminal."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_unprintable(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        """Indent the lines of a traceback, whose exception may quote a client."""
        return "\n    ".join(map(escape_unprintable, super().format(record).split("\n")))


class _UnformattedQueueHandler(QueueHandler):
    def prepare(self, record: logging.LogRecord) -> logging.LogRecord:
        """Leave formatting to the listener's thread. The record stays in this process, so it need not be copied."""
        return record


class _BatchingQueueListener(QueueListener):
    def dequeue(self, block: bool) -> logging.LogRecord:
        """Delay the first record of a batch, so that formatting does not hold the GIL while its reply is relayed."""
        was_idle = self.queue.empty()  # type: ignore[attr-defined]
        record = super().dequeue(block)
        if was_idle:
            time.sleep(BATCH_DELAY_SECONDS)
        return record


class _LogFileHandler(RotatingFileHandler):
    def shouldRollover(self, record: logging.LogRecord) -> bool:
        """The inherited check formats each record a second time and makes three system calls."""
        return self.stream is not None and self.stream.tell() >= self.maxBytes


def _redact_malformed_request(record: logging.LogRecord) -> bool:
    """aiohttp quotes a malformed request, and the quoted line may hold a key."""
    if record.exc_info and record.exc_info[0] and record.exc_info[0].__module__ == "aiohttp.http_exceptions":
        record.msg, record.args, record.exc_info = "a request was not valid HTTP", (), None
    return True
