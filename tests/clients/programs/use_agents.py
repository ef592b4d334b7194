import asyncio
import json

from agents import Agent, Runner, function_tool, set_default_openai_api
from scenario import QUESTION, SYSTEM, Trip, report, weather

# It reads the server's address from OPENAI_BASE_URL.
talker = Agent(name="Talker", model="story", instructions=SYSTEM)
caller = talker.clone(tools=[function_tool(weather)])


def call_of(run):
    [call] = [item.raw_item for item in run.new_items if item.type == "tool_call_item"]
    return [call.name, json.loads(call.arguments)]


async def streamed(agent):
    run = Runner.run_streamed(agent, QUESTION)
    events = [e.data async for e in run.stream_events() if e.type == "raw_response_event"]
    return run, [event.delta for event in events if event.type == "response.output_text.delta"]


async def use(api):
    set_default_openai_api(api)
    reply, called = await Runner.run(talker, QUESTION), await Runner.run(caller, QUESTION)
    shaped = await Runner.run(talker.clone(output_type=Trip), QUESTION)
    usage = reply.context_wrapper.usage
    return {
        "chat": reply.final_output,
        "usage": [usage.input_tokens, usage.output_tokens],
        "stream": (await streamed(talker))[1],
        "call": call_of(called),
        "streamed_call": call_of((await streamed(caller))[0]),
        "after_call": called.final_output,
        "structured": shaped.final_output.model_dump(),
    }


async def main():
    report(responses=await use("responses"), chat=await use("chat_completions"))


asyncio.run(main())
