import json
from functools import partial

import litellm
from scenario import MESSAGES, TEXTS, URL, Trip, report, weather

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": weather.__doc__, "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


def use(chat_provider, embedding_provider, **server):
    complete = partial(litellm.completion, f"{chat_provider}/story", **server)
    asking = complete(MESSAGES, tools=TOOLS).choices[0].message
    [call] = asking.tool_calls
    arguments = json.loads(call.function.arguments)
    result = {"role": "tool", "tool_call_id": call.id, "content": weather(**arguments)}
    joined = litellm.stream_chunk_builder([*complete(MESSAGES, tools=TOOLS, stream=True)])
    [streamed] = joined.choices[0].message.tool_calls
    shaped = complete(MESSAGES, response_format=Trip).choices[0].message
    vectors = litellm.embedding(f"{embedding_provider}/encoder", TEXTS, **server)
    reply = complete(MESSAGES)
    return {
        "chat": reply.choices[0].message.content,
        "usage": [reply.usage.prompt_tokens, reply.usage.completion_tokens],
        "stream": [part.choices[0].delta.content or "" for part in complete(MESSAGES, stream=True)],
        "call": [call.function.name, arguments],
        "streamed_call": [streamed.function.name, json.loads(streamed.function.arguments)],
        "after_call": complete([*MESSAGES, asking, result], tools=TOOLS).choices[0].message.content,
        "structured": Trip.model_validate_json(shaped.content).model_dump(),
        "embeddings": [each["embedding"] for each in vectors.data],
    }


report(
    openai=use("openai", "openai", api_base=f"{URL}/v1", api_key="none"),
    vllm=use("hosted_vllm", "hosted_vllm", api_base=f"{URL}/v1"),
    ollama=use("ollama_chat", "ollama", api_base=URL),
)
