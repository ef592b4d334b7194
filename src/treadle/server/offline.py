"""The protocols without HTTP, for requests that come in a file."""

from treadle.server.asks import Ask
from treadle.server.bodies import parse_body
from treadle.server.errors import ApiError, unsupported
from treadle.server.protocols.chat import ChatWriter
from treadle.server.protocols.chat_request import ChatBody
from treadle.server.protocols.completions import CompletionBody, CompletionWriter
from treadle.server.protocols.responses import ResponseWriter
from treadle.server.protocols.responses_request import ResponsesBody
from treadle.server.response_store import Shelf
from treadle.server.writer import Writer

_URLS = "/v1/chat/completions, /v1/completions or /v1/responses"


def translate(url: str, data: bytes) -> tuple[Ask, Writer]:
    """Raises `ApiError`, as the route would."""
    writer: Writer
    if url == "/v1/chat/completions":
        ask, writer = parse_body(data, ChatBody).ask(), ChatWriter(None)
    elif url == "/v1/completions":
        completion = parse_body(data, CompletionBody)
        ask, writer = completion.ask(), CompletionWriter(completion)
    elif url == "/v1/responses":
        response = parse_body(data, ResponsesBody)
        ask, writer = response.ask(Shelf()), ResponseWriter(response, Shelf())
    else:
        raise ApiError(f"url must be {_URLS}, not {url!r:.100}", 404)
    if ask.conversation is not None:
        raise unsupported("conversation", "only a server keeps conversations")
    ask.check_replies()
    return ask, writer
