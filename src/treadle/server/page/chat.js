// The conversation: what is sent, and what becomes of a reply that ends early.

import { streamChat } from "./api.js";
import { addToDraft, setBusy, startComposer } from "./composer.js";
import { byId } from "./dom.js";
import { clearNotice, showNotice } from "./notice.js";
import { Reply } from "./reply.js";
import { settings } from "./settings.js";
import { perTab } from "./storage.js";
import { showTurns, startTranscript } from "./transcript.js";

let turns = perTab.read("turns", []); // each is {message: {text, images}, reply}
let running = null; // the AbortController of the reply in progress

export function startChat() {
  startComposer({ onSend: send, onStop: stop });
  startTranscript({ onRegenerate: regenerate });
  byId("new-chat").addEventListener("click", () => {
    stop();
    turns = [];
    clearNotice();
    changed();
  });
  window.addEventListener("pagehide", save);
  showTurns(turns);
}

function stop() {
  running?.abort();
}

async function send(message) {
  const turn = { message };
  turns.push(turn);
  // Kept in the conversation, a message that the server refuses would fail every later one too.
  if (!(await answer(turn)) && turns.includes(turn)) {
    turns.pop();
    addToDraft(message);
  }
  changed();
}

async function regenerate() {
  if (running) return;
  const turn = turns.at(-1);
  const previous = turn.reply;
  if (!(await answer(turn))) turn.reply = previous;
  changed();
}

/** Streams a reply into the last turn. Returns whether there is one to keep. */
async function answer(turn) {
  const request = { model: settings.model, messages: messages(), ...settings.sampling };
  const reply = (turn.reply = new Reply());
  running = new AbortController();
  clearNotice();
  setBusy(true);
  showTurns(turns, { scrollToEnd: true });
  try {
    for await (const chunk of streamChat(request, running.signal)) {
      reply.add(chunk);
      showTurns(turns);
    }
    reply.end();
    return true;
  } catch (error) {
    if (!running.signal.aborted) showNotice(error.message);
    reply.end(running.signal.aborted ? "cancelled" : "error");
    return Boolean(reply.text || reply.reasoning);
  } finally {
    running.abort(); // whatever went wrong, the server should not go on
    running = null;
    setBusy(false);
  }
}

/** The conversation as the API takes it, up to the last turn's message. */
function messages() {
  const system = settings.system ? [{ role: "system", content: settings.system }] : [];
  const history = turns.flatMap(({ message, reply }) => [
    { role: "user", content: contentOf(message) },
    { role: "assistant", content: reply?.text },
  ]);
  return [...system, ...history.slice(0, -1)];
}

function contentOf({ text, images }) {
  if (!images.length) return text;
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

function changed() {
  showTurns(turns);
  save();
}

function save() {
  const whole = turns.map(({ message, reply }) => ({
    message,
    reply: { ...reply, ending: reply.ending ?? "cancelled" }, // leaving the page stops a reply
  }));
  if (perTab.write("turns", whole)) return;
  const withoutImages = (turn) => ({ ...turn, message: { ...turn.message, images: [] } });
  perTab.write("turns", whole.map(withoutImages));
}
