// Talks to the server. A failure is an Error whose message can be shown as it is, and which has
// the server's `status` and `code` if it answered.

import { settings } from "./settings.js";

const patiently = () => AbortSignal.timeout(20_000);

export async function listModels() {
  return (await (await call("v1/models", { signal: patiently() })).json()).data;
}

/** Ends once the model is loaded: this is the least that can be asked of one. */
export async function loadModel(model) {
  await call("tokenize", { method: "POST", body: JSON.stringify({ model, prompt: "" }) });
}

export async function engineView(model) {
  const query = model ? `?${new URLSearchParams({ model })}` : "";
  return (await call(`engine/view${query}`, { signal: patiently() })).json();
}

export async function parseMarkdown(text) {
  const options = { method: "POST", body: text, signal: patiently() };
  return (await call("markdown", options, "text/markdown")).json();
}

/** Yields the chunks of a chat completion. */
export async function* streamChat(request, signal) {
  const body = JSON.stringify({
    ...request,
    stream: true,
    stream_options: { include_usage: true },
  });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  for await (const line of linesOf(response)) {
    if (!line.startsWith("data:")) continue; // the end of an event, or a keep-alive
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw failure(chunk.error);
    yield chunk;
  }
  throw new Error("The connection was lost before the reply ended.");
}

/** Ends when the connection does, for whatever reason. */
async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}

async function call(path, options = {}, type = "application/json") {
  const headers = { "Content-Type": type };
  const key = settings.key;
  if (/[^ -~]/.test(key)) throw new Error("The API key in Settings must be plain ASCII.");
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Is it still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    const problem = key ? "The server refused the API key" : "The server needs an API key";
    throw new Error(`${problem}. Enter it in Settings.`);
  }
  const body = await response.json().catch(() => null); // a proxy's error may be a page
  const { status } = response;
  throw failure({ message: `The server answered with status ${status}.`, ...body?.error, status });
}

const failure = ({ message, code, status }) => Object.assign(new Error(message), { code, status });
