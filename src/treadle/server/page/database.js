// Conversations in IndexedDB. Each message is a record of its own, so two tabs that add to one
// conversation overwrite nothing. Images are apart, so a search does not read them, and the text
// is kept even if they do not fit.

const VERSION = 1;
const STORES = ["conversations", "messages", "images"]; // keys: id, and twice [id, message's id]

let opening = null;

const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const within = (id) => IDBKeyRange.bound([id], [id, []]);

async function open() {
  const request = indexedDB.open("treadle", VERSION);
  request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name));
  const database = await resultOf(request);
  database.onclose = database.onversionchange = () => {
    database.close();
    opening = null;
  };
  return database;
}

/** Runs `work` on the stores, all or nothing, and gives its result once that is committed. */
async function transact(mode, work) {
  const database = await (opening ??= open()).catch((error) => {
    opening = null;
    throw error;
  });
  const transaction = database.transaction(STORES, mode);
  const stores = Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)]));
  const committed = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error ?? new Error("aborted"));
  });
  const working = work(stores);
  working.catch(() => transaction.error || transaction.abort());
  return (await Promise.all([working, committed]))[0];
}

const storedIds = async (store, id) =>
  new Set((await resultOf(store.getAllKeys(within(id)))).map((key) => key[1]));

/** Every conversation's `id`, `title`, `updated` and `leaf`. */
export const readSummaries = () =>
  transact("readonly", ({ conversations }) => resultOf(conversations.getAll()));

/** Every message without its images, and with the id of its `conversation`. */
export const readMessages = () =>
  transact("readonly", ({ messages }) => resultOf(messages.getAll()));

/** Brings a conversation up to date. Returns whether it is stored. */
export const read = (conversation) =>
  transact("readonly", async ({ conversations, messages, images }) => {
    const { id } = conversation;
    const summary = await resultOf(conversations.get(id));
    if (!summary) return false;
    const records = await resultOf(messages.getAll(within(id)));
    for (const record of records) {
      delete record.conversation;
      if (record.role !== "user") continue;
      record.images = conversation.messages.get(record.id)?.images ?? [];
      if (record.images.length < record.imageCount) {
        record.images = (await resultOf(images.get([id, record.id]))) ?? [];
      }
    }
    conversation.merge(summary, records);
    return true;
  });

/** Writes the messages with the `changed` ids, and any that another tab has deleted meanwhile. */
export const writeText = (conversation, changed) =>
  transact("readwrite", async (stores) => {
    const { id } = conversation;
    const old = await resultOf(stores.conversations.get(id));
    const stored = await storedIds(stores.messages, id);
    const { title, updated, leaf, messages } = conversation;
    for (const { images, ...message } of messages.values()) {
      if (stored.has(message.id) && !changed.has(message.id)) continue;
      stores.messages.put({ ...message, conversation: id }, [id, message.id]);
    }
    const removed = [...changed].filter((each) => !messages.has(each));
    const records = removed.length ? await resultOf(stores.messages.getAll(within(id))) : [];
    const others = records.filter((record) => !removed.includes(record.id));
    if (!others.some(({ parent }) => removed.includes(parent))) {
      for (const each of removed) {
        stores.messages.delete([id, each]);
        stores.images.delete([id, each]);
      }
    }
    if (!messages.size && !others.length) stores.conversations.delete(id);
    else stores.conversations.put({ id, title: old?.title ?? title, updated, leaf }, id);
  });

export const writeImages = ({ id, messages }) =>
  transact("readwrite", async ({ images }) => {
    const stored = await storedIds(images, id);
    for (const message of messages.values()) {
      if (!message.images?.length || stored.has(message.id)) continue;
      images.put(message.images, [id, message.id]);
    }
  }).catch(async (error) => {
    // Chromium counts what it refused against the quota until the next commit, and would refuse
    // the text too. A deletion, here of nothing, is the one commit that it allows.
    await transact("readwrite", async ({ images }) => images.delete(id));
    throw error;
  });

export const writeTitle = (id, title) =>
  transact("readwrite", async ({ conversations }) => {
    const summary = await resultOf(conversations.get(id));
    if (summary) conversations.put({ ...summary, title }, id);
  });

export const erase = (id) =>
  transact("readwrite", async ({ conversations, messages, images }) => {
    conversations.delete(id);
    messages.delete(within(id));
    images.delete(within(id));
  });
