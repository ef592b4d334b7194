// Turns a conversation into a request, and the request's stream into its last reply.

import { streamChat } from "./api.js";
import * as library from "./library.js";
import { contextOf } from "./models.js";
import { Reply } from "./reply.js";
import { settings } from "./settings.js";
import { showProgress } from "./transcript.js";

const SAVE_INTERVAL_MS = 1000;
export const CONTEXT_FULL = "context_length_exceeded";

/** Fills in the last reply of a conversation. Gives the error that ended it, if one did. */
export async function streamReply(conversation, reply, shortens, controller) {
  const turns = conversation.turns();
  const earlier = turns.length - 1;
  const arriving = new Reply();
  const update = () => {
    Object.assign(reply, arriving);
    conversation.changed.add(reply.id);
    showProgress();
  };
  const saveChanges = () => conversation.changed.size && library.save(conversation);
  const saving = setInterval(saveChanges, SAVE_INTERVAL_MS);
  try {
    while (true) {
      if (shortens) reply.skipped += Math.ceil((earlier - reply.skipped) / 2);
      const messages = messagesOf(turns.slice(reply.skipped));
      const request = { model: reply.model, messages, ...settings.sampling };
      try {
        for await (const chunk of streamChat(request, controller.signal)) {
          arriving.add(chunk);
          update();
        }
        arriving.finish(contextOf(reply.model));
        return null;
      } catch (error) {
        if (shortens && error.code === CONTEXT_FULL && reply.skipped < earlier) continue;
        arriving.ending = controller.signal.aborted ? "cancelled" : "error";
        return controller.signal.aborted ? null : error;
      }
    }
  } finally {
    controller.abort(); // whatever went wrong, the server should not go on
    clearInterval(saving);
    update();
  }
}

/** The turns as the API takes them, up to the last one's message. */
function messagesOf(turns) {
  const system = settings.system ? [{ role: "system", content: settings.system }] : [];
  const history = turns.flatMap(({ message, reply }) => [
    { role: "user", content: contentOf(message) },
    { role: "assistant", content: reply.text },
  ]);
  return [...system, ...history.slice(0, -1)];
}

function contentOf({ text, images }) {
  if (!images.length) return text;
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}
