import ollama
from scenario import MESSAGES, QUESTION, SYSTEM, TEXTS, URL, Trip, report, weather

client = ollama.Client(URL)
asking = client.chat("story", MESSAGES, tools=[weather]).message
[call] = asking.tool_calls
result = {"role": "tool", "tool_name": "weather", "content": weather(**call.function.arguments)}
parts = client.chat("story", MESSAGES, tools=[weather], stream=True)
[streamed] = [call for part in parts for call in part.message.tool_calls or ()]
shaped = client.chat("story", MESSAGES, format=Trip.model_json_schema())
reply = client.chat("story", MESSAGES)
try:
    client.chat("absent", MESSAGES)
except ollama.ResponseError as error:
    missing = error.status_code
report(
    chat=reply.message.content,
    usage=[reply.prompt_eval_count, reply.eval_count],
    stream=[part.message.content for part in client.chat("story", MESSAGES, stream=True)],
    generate=client.generate("story", QUESTION, system=SYSTEM).response,
    call=[call.function.name, call.function.arguments],
    streamed_call=[streamed.function.name, streamed.function.arguments],
    after_call=client.chat("story", [*MESSAGES, asking, result], tools=[weather]).message.content,
    structured=Trip.model_validate_json(shaped.message.content).model_dump(),
    embeddings=client.embed("encoder", TEXTS).embeddings,
    listed=[model.model for model in client.list().models],
    loaded=[model.model for model in client.ps().models],
    capabilities=client.show("story").capabilities,
    missing=missing,
)
