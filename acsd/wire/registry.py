"""Every dialect, by the name under which albums and ledger rows store it."""

from acsd.wire.chat import Chat
from acsd.wire.dialect import Dialect
from acsd.wire.gemini import Gemini
from acsd.wire.messages import Messages
from acsd.wire.responses import Responses
from acsd.wire.single_input import Completions, Embeddings, GeminiEmbeddings, GeminiInteractions

_CONVERSATION_DIALECTS = (Chat(), Messages(), Responses(), Gemini())
_METERED_DIALECTS = (Completions(), Embeddings(), GeminiEmbeddings(), GeminiInteractions())

DIALECTS: dict[str, Dialect] = {dialect.name: dialect for dialect in (*_CONVERSATION_DIALECTS, *_METERED_DIALECTS)}
