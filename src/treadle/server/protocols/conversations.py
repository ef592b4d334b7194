"""`/v1/conversations`, in OpenAI's shape. A request joins one with its `conversation` field."""

from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import Field

from treadle.server.api import json_response
from treadle.server.asks import footprint
from treadle.server.bodies import Body, Many, at_most
from treadle.server.conversation_store import Conversation
from treadle.server.lanes import unless_small
from treadle.server.protocols.responses_items import Item, messages_of
from treadle.server.response_store import Shelf
from treadle.server.service import Service
from treadle.server.settings import MAX_ITEMS


class ConversationBody(Body):
    items: Many[Item] = Field(default_factory=list)
    metadata: Annotated[dict[str, str], at_most(MAX_ITEMS)] = Field(default_factory=dict)


async def create_conversation(service: Service, body: ConversationBody) -> dict[str, Any]:
    """Starts a history, with any first `items`."""
    shelf = Shelf(service.responses, body.owner)
    conversation = await unless_small(body.size, _begun, body, shelf)
    service.conversations.add(conversation)
    return _card(conversation)


def _begun(body: ConversationBody, shelf: Shelf) -> Conversation:
    messages = messages_of(body.items, shelf)
    return Conversation(body.metadata, messages=messages, size=footprint([body.metadata, messages]))


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/v1/conversations/{conversation_id}")
    async def get_conversation(conversation_id: str) -> Response:
        return json_response(_card(service.conversations.find(conversation_id)))

    @router.delete("/v1/conversations/{conversation_id}")
    async def delete_conversation(conversation_id: str) -> Response:
        service.conversations.delete(conversation_id)
        deleted = {"id": conversation_id, "object": "conversation.deleted", "deleted": True}
        return json_response(deleted)

    return router


def _card(conversation: Conversation) -> dict[str, Any]:
    return {
        "id": conversation.id,
        "object": "conversation",
        "created_at": conversation.created,
        "metadata": conversation.metadata,
    }
