// Talks to the server. A failure is an Error whose message can be shown as it is.

import { settings } from "./settings.js";

export async function listModels() {
  const { data } = await (await call("v1/models")).json();
  return data.map((model) => model.id);
}

export async function engineView() {
  const query = settings.model ? `?${new URLSearchParams({ model: settings.model })}` : "";
  return (await call(`engine/view${query}`, { signal: AbortSignal.timeout(10_000) })).json();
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
    if (chunk.error) throw new Error(chunk.error.message);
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

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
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
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}
