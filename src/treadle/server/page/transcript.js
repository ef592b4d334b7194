// Draws the conversation: an article for each message and its reply.

import { copy, copyButton } from "./clipboard.js";
import { focusDraft } from "./composer.js";
import { byId, count, element, icon, iconButton, patch, submitOnEnter } from "./dom.js";
import { stopFollowing } from "./follow.js";
import { MarkdownView } from "./markdown.js";
import { isLoading, onModelsChange } from "./models.js";

const ENDINGS = {
  length: "Reached the token limit",
  context: "Filled the context",
  cancelled: "Stopped",
  error: "Cut short by an error",
  null: "Unfinished", // its tab was closed, or is still receiving it
};

const transcript = byId("transcript");
const articles = new WeakMap(); // by message
let actions;
let conversation;
let streaming; // the reply that is arriving, if one is
let frame = null;

export function startTranscript(handlers) {
  actions = handlers;
  onModelsChange(showProgress);
  window.addEventListener("beforeunload", (event) => {
    const edits = [...transcript.querySelectorAll(".editor textarea")];
    if (edits.some(({ value, defaultValue }) => value !== defaultValue)) event.preventDefault();
  });
}

export function showConversation(shown, arriving) {
  if (shown !== conversation) transcript.replaceChildren();
  [conversation, streaming] = [shown, arriving];
  const turns = shown.turns();
  const skipped = turns.at(-1)?.reply.skipped;
  turns.forEach(({ message, reply }, index) => {
    if (!articles.has(message)) articles.set(message, new Article(message));
    const article = articles.get(message);
    while (![article.node, undefined].includes(transcript.children[index])) {
      transcript.children[index].remove();
    }
    if (!article.node.isConnected) {
      transcript.append(article.node);
      article.reply = null; // its Markdown may have been dropped from the queue
    }
    article.draw(reply, index > 0 && index === skipped);
  });
  while (transcript.children.length > turns.length) transcript.lastChild.remove();
  transcript.classList.toggle("busy", Boolean(arriving));
  byId("welcome").hidden = turns.length > 0;
}

/** Draws the arriving reply once a frame at most, however fast the tokens come. */
export function showProgress() {
  frame ??= requestAnimationFrame(() => {
    frame = null;
    if (streaming) articles.get(conversation.messages.get(streaming.parent)).drawReply();
  });
}

export const closeEditor = (message) => articles.get(message).closeEditor();

class Article {
  reply = null;
  #text;
  #reasoning;

  constructor(message) {
    this.message = message;
    const { text, images, imageCount } = message;
    const pictures = images.map((src) => element("img", { src, alt: "Attached image" }));
    const missing = imageCount - images.length;
    this.node = element(
      "article",
      {},
      element("p", { class: "cut" }, "The model no longer sees the messages above"),
      element(
        "div",
        { class: "message", role: "group", "aria-label": "You" },
        pictures,
        missing > 0 && element("small", {}, `${count(missing, "image")} could not be saved`),
        text && element("p", { dir: "auto" }, text),
      ),
      element(
        "div",
        { class: "message-tools" },
        versionButtons("message"),
        iconButton("pencil", "Edit message", { class: "edit" }),
      ),
      element("details", { class: "reasoning" }, element("summary"), element("div")),
      element("div", { class: "reply" }),
      element(
        "footer",
        {},
        element("span", { class: "facts" }),
        versionButtons("reply"),
        copyButton("Copy reply"),
        element("button", { class: "again" }, icon("again"), "Regenerate"),
      ),
    );
    this.node.addEventListener("click", ({ target }) => this.#clicked(target.closest("button")));
    this.#part("summary").addEventListener("click", () => streaming || stopFollowing());
    this.#part(".reasoning").addEventListener("toggle", () => this.drawReply());
  }

  #part = (selector) => this.node.querySelector(selector);

  draw(reply, followsCut) {
    if (reply !== this.reply) {
      this.reply = reply;
      this.#text = this.#newView(".reply", "reply markdown");
      Object.assign(this.#text.root, { role: "group", ariaLabel: reply.model ?? "Model" });
      this.#reasoning = this.#newView(".reasoning > div", "markdown");
    }
    this.#part(".cut").hidden = !followsCut;
    drawVersions(this.#part(".message-tools .versions"), this.message);
    drawVersions(this.#part("footer .versions"), reply);
    this.drawReply();
  }

  #newView(selector, classes) {
    const root = element("div", { class: classes, dir: "auto" });
    this.#part(selector).replaceWith(root);
    return new MarkdownView(root);
  }

  drawReply() {
    const { text, reasoning, ending } = this.reply;
    const isThinking = this.reply === streaming && !text;
    const details = this.#part(".reasoning");
    this.node.ariaBusy = String(this.reply === streaming);
    details.hidden = !reasoning.trim();
    setText(this.#part("summary"), isThinking ? "Reasoning…" : "Reasoning");
    if (details.open) this.#reasoning.show(reasoning, Boolean(ending));
    this.#text.show(text, Boolean(ending));
    setText(this.#part(".facts"), factsOf(this.reply).filter(Boolean).join(" · "));
    this.#part(".facts").title = this.reply.model ?? "";
  }

  #clicked(button) {
    if (button?.matches(".copy")) {
      const code = button.closest(".code")?.querySelector("code");
      copy(code ? code.textContent : this.reply.text, button);
    } else if (button?.matches(".again")) actions.onRegenerate(this.message);
    else if (button?.matches(".edit")) this.#openEditor();
    else if (button?.matches(".versions button")) this.#step(button);
  }

  #step(button) {
    const message = button.closest("footer") ? this.reply : this.message;
    const versions = conversation.childrenOf(message.parent);
    const next = versions[versions.indexOf(message) + Number(button.value)];
    if (!next) return;
    stopFollowing();
    actions.onVersion(next);
    // Another version of a message has an article of its own.
    articles.get(next)?.node.querySelector(`.versions [value="${button.value}"]`).focus();
  }

  #openEditor() {
    const field = element("textarea", { "aria-label": "Edited message", dir: "auto" });
    field.defaultValue = this.message.text;
    field.rows = Math.min(field.value.split("\n").length + 1, 12);
    const cancel = element("button", { type: "button" }, "Cancel");
    const send = element("button", { class: "primary" }, "Send");
    const form = element("form", { class: "editor" }, field, cancel, send);
    const leave = (event) => {
      event.preventDefault();
      this.closeEditor();
      focusDraft();
    };
    cancel.addEventListener("click", leave);
    form.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing) leave(event);
    });
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      actions.onEdit(this.message, () => field.value);
    });
    submitOnEnter(field);
    stopFollowing();
    this.#part(".message").after(form);
    field.focus();
    field.selectionStart = field.value.length;
  }

  closeEditor() {
    this.#part(".editor")?.remove();
  }
}

const setText = (node, text) => patch(node, [new Text(text)]);

const versionButtons = (noun) =>
  element(
    "span",
    { class: "versions" },
    iconButton("left", `Previous ${noun}`, { value: -1 }),
    element("span"),
    iconButton("right", `Next ${noun}`, { value: 1 }),
  );

function drawVersions(group, message) {
  const versions = conversation.childrenOf(message.parent);
  const place = versions.indexOf(message) + 1;
  const [previous, label, next] = group.children;
  group.hidden = versions.length < 2;
  setText(label, `${place} / ${versions.length}`);
  previous.ariaDisabled = String(place === 1); // `disabled` would drop the focus
  next.ariaDisabled = String(place === versions.length);
}

function factsOf(reply) {
  const { ending, model, tokens, tokensPerSecond, secondsToFirst, cachedTokens } = reply;
  return [
    reply === streaming ? !tokens && isLoading(model) && `Loading ${model}…` : ENDINGS[ending],
    tokensPerSecond && `${tokensPerSecond.toFixed(1)} tokens/s`,
    tokens && count(tokens, "token"),
    secondsToFirst && `first in ${secondsToFirst.toFixed(2)} s`,
    cachedTokens && `${count(cachedTokens, "prompt token")} cached`,
  ];
}
