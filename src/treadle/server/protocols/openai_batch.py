"""OpenAI's protocols without HTTP, for the requests of a batch file."""

from treadle.server.api_error import ApiError, unsupported
from treadle.server.protocols.interface import GenerationRequest, ResponseFormatter
from treadle.server.protocols.openai_chat import ChatCompletionRequest, ChatFormatter
from treadle.server.protocols.openai_completions import CompletionFormatter, CompletionRequest
from treadle.server.protocols.openai_responses import ResponsesFormatter, ResponsesRequest
from treadle.server.stores import ResponseStore, ResponseStoreView
from treadle.server.validation import parse_body

_URLS = "/v1/chat/completions, /v1/completions or /v1/responses"


def translate(url: str, data: bytes) -> tuple[GenerationRequest, ResponseFormatter]:
    """Reads a body as the route at `url` would, and raises the same errors."""
    formatter: ResponseFormatter
    if url == "/v1/chat/completions":
        request, formatter = (
            parse_body(data, ChatCompletionRequest).to_request(),
            ChatFormatter(None),
        )
    elif url == "/v1/completions":
        completion = parse_body(data, CompletionRequest)
        request, formatter = completion.to_request(), CompletionFormatter(completion)
    elif url == "/v1/responses":
        response = parse_body(data, ResponsesRequest)
        store = ResponseStoreView(ResponseStore(0), b"")  # which holds nothing
        request, formatter = response.to_request(store), ResponsesFormatter(response, store)
    else:
        raise ApiError(f"url must be {_URLS}, not {url!r:.100}", 404)
    if request.conversation is not None:
        raise unsupported("conversation", "only a server keeps conversations")
    request.check_reply_count()
    return request, formatter
