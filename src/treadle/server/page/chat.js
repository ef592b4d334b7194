// The conversation on show: what is sent, and what becomes of a reply that ends early.

import { addToDraft, focusDraft, setBusy, startComposer, takeDraft } from "./composer.js";
import { Conversation } from "./conversation.js";
import { byId, number } from "./dom.js";
import { followEnd } from "./follow.js";
import * as library from "./library.js";
import { chosenModel, contextOf, expectLoad, findModels, preferModel } from "./models.js";
import { clearNotice, showNotice } from "./notice.js";
import { Reply } from "./reply.js";
import { CONTEXT_FULL, streamReply } from "./request.js";
import { markCurrent, startSidebar } from "./sidebar.js";
import { closeEditor, showConversation, startTranscript } from "./transcript.js";

let current = new Conversation();
let running = null; // {controller, reply, ended, isBehind} while a reply streams
let visits = 0; // so that of two slow openings the later wins

export async function startChat() {
  startComposer({ onSend: send, onStop: stop });
  startTranscript({ onRegenerate: regenerate, onEdit: edit, onVersion: showVersion });
  startSidebar({ onOpen: open, beforeDelete: (id) => id === current.id && open() });
  byId("new-chat").addEventListener("click", newChat);
  window.addEventListener("hashchange", () => open(location.hash.slice(1)));
  document.addEventListener("visibilitychange", () => {
    if (running) library.save(current);
    else if (!document.hidden) catchUp(); // a tab that closes may save, yet not get to say so
  });
  library.onChange((id, kind) => id === current.id && kind === "edited" && catchUp());
  const adopted = await library.adoptTabsConversation();
  await open(adopted?.id ?? location.hash.slice(1));
}

/** Takes in what another tab, or the list, has done to this conversation. */
async function catchUp() {
  const conversation = current;
  if (running) running.isBehind = true;
  if (running || !conversation.messages.size) return;
  const exists = await library.refresh(conversation).catch(() => true);
  if (conversation !== current || running) return;
  if (exists) draw();
  else open();
}

function newChat() {
  focusDraft();
  return open();
}

/** Shows the conversation with this id, or a new one. */
async function open(id) {
  const visit = ++visits;
  if (id === current.id) return;
  await stop();
  let problem = "That conversation is not in this browser.";
  const failed = (error) => void (problem = `The conversation could not be read: ${error.message}`);
  const found = id && (await library.open(id).catch(failed));
  if (visit !== visits || running) return;
  current = found || new Conversation();
  clearNotice();
  if (id && !found) showNotice(problem);
  if (found) preferModel(found.turns().at(-1)?.reply.model);
  draw();
  followEnd();
}

function draw() {
  const hasBegun = current.messages.size > 0;
  history.replaceState(null, "", hasBegun ? `#${current.id}` : location.pathname + location.search);
  document.title = hasBegun ? `${current.title} · Treadle` : "Treadle";
  markCurrent(current.id);
  showConversation(current, running?.reply);
}

function stop() {
  running?.controller.abort();
  return running?.ended;
}

function showVersion(message) {
  current.showBranch(message.id);
  clearNotice();
  draw();
  library.save(current);
  catchUp();
}

// Each of the three ways to ask can be tried again with `shortens`, if the context is full.

async function send(content, shortens = false) {
  const again = () => {
    const draft = takeDraft();
    if (draft) send(draft, true);
  };
  if (!(await answer({ parent: current.leaf, content, shortens, again }))) addToDraft(content);
}

async function edit(original, readText, shortens = false) {
  const content = { text: readText(), images: original.images };
  if (running || !(content.text.trim() || content.images.length)) return;
  const again = () => edit(original, readText, true);
  if (await answer({ parent: original.parent, content, shortens, again })) closeEditor(original);
}

function regenerate(message, shortens = false) {
  if (!running) answer({ message, shortens, again: () => regenerate(message, true) });
}

/** Streams a reply to `message`, or to a new one with `content`. Returns whether it is kept. */
async function answer({ message, parent, content, shortens, again }) {
  const [conversation, leaf] = [current, current.leaf];
  message ??= current.add(parent, { ...content, role: "user", imageCount: content.images.length });
  // What has been left out stays out, so later prompts start alike and hit the cache.
  const before = [current.messages.get(message.parent), ...current.childrenOf(message.id)];
  const skipped = Math.max(...before.map((reply) => reply?.skipped ?? 0));
  const model = chosenModel()?.id;
  const reply = current.add(message.id, { ...new Reply(), role: "assistant", model, skipped });
  const { promise: ended, resolve } = Promise.withResolvers();
  running = { controller: new AbortController(), reply, ended };
  clearNotice();
  focusDraft();
  setBusy(true);
  draw();
  followEnd();
  expectLoad();
  library.save(conversation);

  const error = await streamReply(conversation, reply, shortens, running.controller);
  const isKept = Boolean(reply.text || reply.reasoning || (!error && reply.ending !== "cancelled"));
  const canShorten = reply.skipped < conversation.turns().length - 1;
  // Kept in the conversation, a message that the server refuses would fail every later one too.
  if (!isKept) {
    conversation.remove(reply);
    if (content) conversation.remove(message);
    conversation.leaf = leaf;
  }
  if (error?.code === CONTEXT_FULL) {
    const subject = canShorten ? "The conversation" : "This message";
    const problem = `${subject} does not fit in the model's context`;
    explainFullContext(problem, model, canShorten && again);
  } else if (error) {
    showNotice(error.message);
  } else if (reply.ending === "context") {
    const retry = canShorten && (() => regenerate(message, true));
    explainFullContext("The reply stopped because it filled the model's context", model, retry);
  }
  const { isBehind } = running;
  running = null;
  setBusy(false);
  draw();
  library.save(conversation);
  if (isBehind) catchUp();
  findModels().catch(() => {}); // the request may have loaded one, and unloaded others
  resolve();
  return isKept;
}

function explainFullContext(problem, model, shorten) {
  const context = contextOf(model);
  const what = context ? `${problem} of ${number(context)} tokens.` : `${problem}.`;
  if (!shorten) {
    showNotice(`${what} Shorten the message, or serve the model with a larger --context.`);
    return;
  }
  showNotice(`${what} The model can go on without the oldest messages, which stay on this page.`, {
    "Go on without them": shorten,
    "New chat": newChat,
  });
}
