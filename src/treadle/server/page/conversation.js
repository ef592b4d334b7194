// A conversation is a tree of messages: regenerating or editing adds a branch, and removes nothing.

const TITLE_LENGTH = 60;

// `crypto.randomUUID` is missing over plain HTTP.
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export class Conversation {
  id = newId();
  title = "";
  updated = 0; // as `Date.now()`
  leaf = null; // the id of the last message of the branch on show
  /** By id. Each has `id`, `parent`, `created`, `role` and `text`. A user's has `imageCount` and
   * `images`, and at least one reply. The fields of a reply are in reply.js. */
  messages = new Map();
  changed = new Set(); // the ids of messages that were added, changed or removed since a save

  /** Adds a message after the one with the id `parent`, and shows it. */
  add(parent, fields) {
    this.updated = Math.max(Date.now(), this.updated + 1); // versions are ordered by it
    const message = { ...fields, id: newId(), parent, created: this.updated };
    this.title ||= titleOf(message.text);
    this.messages.set(message.id, message);
    this.changed.add(message.id);
    this.leaf = message.id;
    return message;
  }

  remove({ id }) {
    this.messages.delete(id);
    this.changed.add(id);
    if (!this.messages.size) this.title = "";
  }

  /** The branch that ends at a reply, as `{message, reply}` pairs. */
  turns(leaf = this.leaf) {
    const turns = [];
    for (let reply = this.messages.get(leaf); reply;) {
      const message = this.messages.get(reply.parent);
      turns.push({ message, reply });
      reply = this.messages.get(message.parent);
    }
    return turns.reverse();
  }

  /** The versions of the message that follows the one with this id, oldest first. */
  childrenOf(id) {
    const children = [...this.messages.values()].filter(({ parent }) => parent === id);
    return children.sort((a, b) => a.created - b.created);
  }

  /** Shows the newest branch through a message. */
  showBranch(id) {
    for (let next = id; next !== undefined; next = this.childrenOf(next).at(-1)?.id) {
      this.leaf = next;
    }
  }

  /** Takes in what is stored, which another tab may have changed. Unsaved changes stay. */
  merge({ title, updated, leaf }, messages) {
    const stored = new Set(messages.map(({ id }) => id));
    for (const id of this.changed.size ? [] : this.messages.keys()) {
      if (!stored.has(id)) this.messages.delete(id);
    }
    for (const message of messages.filter(({ id }) => !this.changed.has(id))) {
      this.messages.set(message.id, Object.assign(this.messages.get(message.id) ?? {}, message));
    }
    Object.assign(this, { title, updated });
    this.showBranch([this.leaf, leaf].find((id) => this.messages.has(id)) ?? null);
  }
}

function titleOf(text) {
  const letters = [...text.trim().slice(0, 4 * TITLE_LENGTH).replace(/\s+/g, " ")];
  const title = letters.slice(0, TITLE_LENGTH).join("");
  return letters.length > TITLE_LENGTH ? `${title}…` : title || "Image";
}
