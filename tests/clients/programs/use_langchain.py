import operator
import sys
from functools import reduce

from langchain_core.tools import tool
from scenario import MESSAGES, TEXTS, URL, Trip, report, weather

if sys.argv[1] == "ollama":
    from langchain_ollama import ChatOllama, OllamaEmbeddings

    model = ChatOllama(model="story", base_url=URL)
    encoder = OllamaEmbeddings(model="encoder", base_url=URL)
else:
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    server = {"base_url": f"{URL}/v1", "api_key": "none"}
    model = ChatOpenAI(model="story", **server)
    # Otherwise it downloads OpenAI's tokenizer, and sends that one's token ids.
    encoder = OpenAIEmbeddings(model="encoder", check_embedding_ctx_length=False, **server)

forecast = tool(weather)
caller = model.bind_tools([forecast])
asking = caller.invoke(MESSAGES)
[call] = asking.tool_calls
[streamed] = reduce(operator.add, caller.stream(MESSAGES)).tool_calls
reply = model.invoke(MESSAGES)
report(
    chat=reply.text,
    usage=[reply.usage_metadata["input_tokens"], reply.usage_metadata["output_tokens"]],
    stream=[chunk.text for chunk in model.stream(MESSAGES)],
    call=[call["name"], call["args"]],
    streamed_call=[streamed["name"], streamed["args"]],
    after_call=caller.invoke([*MESSAGES, asking, forecast.invoke(call)]).text,
    structured=model.with_structured_output(Trip).invoke(MESSAGES).model_dump(),
    embeddings=encoder.embed_documents(TEXTS),
)
