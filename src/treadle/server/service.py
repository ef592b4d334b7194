"""What all requests share."""

import asyncio

from treadle.server.conversation_store import ConversationStore
from treadle.server.flushing import Flusher
from treadle.server.health import Health
from treadle.server.hosting import Host
from treadle.server.metrics import Metrics
from treadle.server.response_store import ResponseStore
from treadle.server.settings import ServerSettings


class Service:
    def __init__(self, settings: ServerSettings, host: Host) -> None:
        self.settings, self.host = settings, host
        self.metrics, self.health = Metrics(host), Health(host)
        self.conversations = ConversationStore(settings)
        self.responses = ResponseStore(int(settings.stored_responses_mib * 2**20))
        self.flusher = Flusher()
        self.tasks: set[asyncio.Task[None]] = set()  # of exchanges: the loop holds them only weakly
        self.unqueued: set[asyncio.Task[None]] = set()  # waiting for their turn or the tokenizer
