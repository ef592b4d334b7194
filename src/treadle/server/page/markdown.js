// Draws Markdown from the tree that the server makes of it. Until there is one, the text is plain.

import { parseMarkdown } from "./api.js";
import { copyButton } from "./clipboard.js";
import { element, patch, sleep } from "./dom.js";

const INTERVAL_MS = 80; // between two trees of a growing text
const REST_PER_WORK = 5; // so that a long block takes a sixth of a core from the model at most
const RETRY_MS = 3000;
const REFUSALS = [413, 501]; // too long, or no parser: asking again would not help
const LINE_END = /\r\n?|\n/g;
const DEFINITION = "]:"; // of a link, which may change any block before or after it

const waiting = []; // views. The last, which is lowest on the page, is served first
let isWorking = false;
let isServerAway = false;

/** Keeps an element in step with a text that can only grow. */
export class MarkdownView {
  #text = "";
  #isWhole = false;
  #settledBlocks = 0; // which are not parsed again
  #settledLength = 0; // of their text
  #hasTree = false;

  constructor(root) {
    this.root = root;
  }

  show(text, isWhole) {
    if (text === this.#text && (isWhole === this.#isWhole || !text)) return;
    [this.#text, this.#isWhole] = [text, isWhole];
    if (!this.#hasTree || isServerAway) this.#drawPlain();
    if (!waiting.includes(this)) waiting.push(this);
    queueMicrotask(work);
  }

  /** Returns how long to wait before asking the server again, in milliseconds. */
  async update() {
    const isAfresh = this.#isWhole && this.#text.includes(DEFINITION);
    const [kept, start] = isAfresh ? [0, 0] : [this.#settledBlocks, this.#settledLength];
    const text = this.#text.slice(start);
    try {
      const { blocks, settled, lines, seconds } = await parseMarkdown(text);
      patch(this.root, blocks.map(nodeOf), kept);
      const lastEnd = [...text.matchAll(LINE_END)][lines - 1];
      this.#settledBlocks = kept + settled;
      this.#settledLength = start + (lastEnd ? lastEnd.index + lastEnd[0].length : 0);
      [this.#hasTree, isServerAway] = [true, false];
      return this.#isWhole ? 0 : Math.max(INTERVAL_MS, REST_PER_WORK * 1000 * seconds);
    } catch (error) {
      this.#drawPlain();
      if (REFUSALS.includes(error.status)) return this.#isWhole ? 0 : RETRY_MS;
      if (!waiting.includes(this)) waiting.unshift(this);
      isServerAway = true;
      return RETRY_MS;
    }
  }

  #drawPlain() {
    const rest = element("p", { class: "plain" }, this.#text.slice(this.#settledLength));
    patch(this.root, [rest], this.#settledBlocks);
    this.#hasTree = false;
  }
}

async function work() {
  if (isWorking) return;
  isWorking = true;
  while (waiting.length) {
    const view = waiting.pop();
    const pause = view.root.isConnected && (await view.update());
    if (pause) await sleep(pause);
  }
  isWorking = false;
}

function nodeOf(tree) {
  if (typeof tree === "string") return tree;
  const [tag, attributes, ...children] = tree;
  const node = element(tag, attributes, children.map(nodeOf));
  node.normalize(); // one text node for each run, which `patch` can then extend
  if (tag === "a") {
    Object.assign(node, { title: node.href, target: "_blank", rel: "noopener noreferrer" });
  } else if (tag === "table") {
    return element("div", { class: "table" }, node);
  } else if (tag === "pre") {
    const language = element("span", {}, node.dataset.language);
    const bar = element("header", {}, language, copyButton("Copy code"));
    return element("div", { class: "code", dir: "ltr" }, bar, node);
  }
  return node;
}
