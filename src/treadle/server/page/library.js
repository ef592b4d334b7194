// All the conversations: those in the database, and those that it refused, which this tab holds.

import { Conversation } from "./conversation.js";
import * as database from "./database.js";
import { perTab } from "./storage.js";

const RETRY_MS = 5000;
const EXCERPT_LEAD = 24; // characters before a match
const EXCERPT_LENGTH = 120;

const otherTabs = new BroadcastChannel("treadle");
const listeners = [];
let queue = Promise.resolve();
let persisting;

/** By id: `{conversation, part, error}`, where the `part` that failed is "text" or "images". */
export const unsaved = new Map();

/** Calls `listener(id, kind)` after a conversation is "saved" here, or "edited" anywhere else. */
export const onChange = (listener) => listeners.push(listener);

const tellListeners = (id, kind) => listeners.forEach((listener) => listener(id, kind));
otherTabs.onmessage = ({ data: id }) => tellListeners(id, "edited");

function announce(id, kind) {
  otherTabs.postMessage(id);
  tellListeners(id, kind);
}

/** Runs `work` after all that was asked for before it. */
export function inTurn(work) {
  const result = queue.then(work);
  queue = result.catch(() => {});
  return result;
}

/** Returns whether all of it was stored. */
export function save(conversation) {
  return inTurn(async () => {
    const { id, changed } = conversation;
    conversation.changed = new Set();
    let part = "text";
    try {
      await database.writeText(conversation, changed);
      part = "images";
      const hasImages = [...conversation.messages.values()].some(({ images }) => images?.length);
      if (hasImages) await database.writeImages(conversation);
      unsaved.delete(id);
      persisting ??= navigator.storage?.persist(); // or a browser short of space may evict it all
    } catch (error) {
      if (part === "text") changed.forEach((each) => conversation.changed.add(each));
      if (conversation.messages.size) unsaved.set(id, { conversation, part, error });
      else unsaved.delete(id);
    }
    announce(id, "saved");
    return !unsaved.has(id);
  });
}

/** Gives null if there is no such conversation. */
export async function open(id) {
  const conversation = Object.assign(new Conversation(), { id });
  const isStored = await refresh(conversation);
  return unsaved.get(id)?.conversation ?? (isStored ? conversation : null);
}

/** Reads what other tabs have added. Returns whether the conversation still exists. */
export function refresh(conversation) {
  return inTurn(() => unsaved.has(conversation.id) || database.read(conversation));
}

/** Every conversation's id, newest first. Unlike `list`, it fails if storage cannot be read. */
export async function allIds() {
  return withHeld(await database.readSummaries()).map(({ id }) => id);
}

const held = () => [...unsaved.values()].map(({ conversation }) => conversation);

function withHeld(summaries) {
  const stored = summaries.filter(({ id }) => !unsaved.has(id));
  return [...stored, ...held()].sort((a, b) => b.updated - a.updated);
}

/** The summaries, newest first. With a query, only those that hold it, with an `excerpt`. */
export async function list(query = "") {
  const orNone = (reading) => reading.catch(() => []); // the first save reports blocked storage
  const summaries = withHeld(await orNone(database.readSummaries()));
  if (!query) return summaries;

  const pattern = new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "iu");
  const excerpts = new Map();
  const search = (id, { text }) => {
    const at = excerpts.has(id) ? -1 : text.search(pattern);
    const start = Math.max(at - EXCERPT_LEAD, 0);
    if (at >= 0) excerpts.set(id, (start ? "…" : "") + text.slice(start, start + EXCERPT_LENGTH));
  };
  for (const record of await orNone(database.readMessages())) search(record.conversation, record);
  for (const { id, messages } of held()) messages.forEach((message) => search(id, message));
  return summaries
    .filter(({ id, title }) => excerpts.has(id) || pattern.test(title))
    .map(({ id, title, updated }) => ({ id, title, updated, excerpt: excerpts.get(id) }));
}

export async function rename(id, title) {
  if (unsaved.has(id)) unsaved.get(id).conversation.title = title;
  await change(id, () => database.writeTitle(id, title));
  announce(id, "edited");
}

export async function remove(id) {
  await change(id, () => database.erase(id));
  unsaved.delete(id);
  announce(id, "edited");
  retry();
}

/** Room may come from another tab or program, and a browser notices new room only after a while. */
function retry() {
  for (const { conversation } of unsaved.values()) save(conversation);
}
setInterval(retry, RETRY_MS);

function change(id, work) {
  return inTurn(work).catch((error) => {
    if (!unsaved.has(id)) throw error;
  });
}

/** Version 0.1.0 kept one conversation for each tab. Moves it here and gives it, if any. */
export async function adoptTabsConversation() {
  const turns = perTab.read("turns", []);
  if (!turns.length) return null;
  const conversation = new Conversation();
  for (const { message, reply } of turns) {
    const fields = { ...message, role: "user", imageCount: message.images.length };
    const { id } = conversation.add(conversation.leaf, fields);
    conversation.add(id, { text: "", reasoning: "", ...reply, role: "assistant" });
  }
  if (await save(conversation)) perTab.remove("turns");
  return conversation;
}
