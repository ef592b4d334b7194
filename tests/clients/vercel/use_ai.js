import { readFileSync } from "node:fs";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { Output, embedMany, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const given = JSON.parse(readFileSync(new URL("../programs/scenario.json", import.meta.url)));
const baseURL = `${process.env.SERVER_URL}/v1`;
const weather = tool({
  description: given.description,
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => `${given.forecast} in ${city}`,
});
const trip = z.object({ start: z.enum(given.cities), end: z.enum(given.cities) });
const callOf = ([call]) => [call.toolName, call.input];

async function use(provider) {
  const asked = { model: provider("story"), system: given.system, prompt: given.question };
  const reply = await generateText(asked);
  const stream = [];
  for await (const piece of streamText(asked).textStream) stream.push(piece);
  const called = await generateText({ ...asked, tools: { weather }, stopWhen: stepCountIs(2) });
  const encoder = provider.embeddingModel("encoder");
  return {
    chat: reply.text,
    usage: [reply.usage.inputTokens, reply.usage.outputTokens],
    stream,
    call: callOf(called.steps[0].toolCalls),
    streamed_call: callOf(await streamText({ ...asked, tools: { weather } }).toolCalls),
    after_call: called.text,
    structured: (await generateText({ ...asked, output: Output.object({ schema: trip }) })).output,
    embeddings: (await embedMany({ model: encoder, values: given.texts })).embeddings,
  };
}

// Without that setting, this provider drops the schema before it sends a request.
const compatible = { name: "treadle", baseURL, supportsStructuredOutputs: true };
const results = {
  responses: await use(createOpenAI({ baseURL, apiKey: "none" })),
  compatible: await use(createOpenAICompatible(compatible)),
};
console.log(JSON.stringify(results));
