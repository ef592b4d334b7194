// Gathers a stream's chunks into a reply, and times them.

const SHORTEST_TIMING_MS = 50; // a reply that arrives in one burst is timed from the request

export class Reply {
  text = "";
  reasoning = "";
  ending = null; // a finish reason, "context", "cancelled" or "error", once it has ended
  tokens = 0; // a count of the chunks, until the server gives its own
  cachedTokens = 0;
  tokensPerSecond = null; // after the first
  secondsToFirst = null;

  #asked = performance.now();
  #first = null;
  #reason = "stop";
  #length = 0; // of the prompt and the reply, in tokens

  add({ choices, usage }) {
    const { delta, finish_reason: reason } = choices?.[0] ?? {};
    if (delta?.content || delta?.reasoning_content) {
      this.text += delta.content ?? "";
      this.reasoning += delta.reasoning_content ?? "";
      this.tokens += 1;
      this.#first ??= performance.now();
      this.secondsToFirst = (this.#first - this.#asked) / 1000;
    }
    if (usage) {
      this.tokens = usage.completion_tokens;
      this.#length = usage.total_tokens;
      this.cachedTokens = usage.prompt_tokens_details?.cached_tokens ?? 0;
    }
    this.#reason = reason ?? this.#reason;
    const elapsed = this.#first === null ? 0 : performance.now() - this.#first;
    if (elapsed >= SHORTEST_TIMING_MS) this.tokensPerSecond = (1000 * (this.tokens - 1)) / elapsed;
    else if (usage) this.tokensPerSecond = (1000 * this.tokens) / (performance.now() - this.#asked);
  }

  /** The API gives one reason for both limits on a reply's length, but their cures differ. */
  finish(context) {
    const isFull = this.#reason === "length" && context && this.#length >= context;
    this.ending = isFull ? "context" : this.#reason;
  }
}
