// Draws the conversation.

import { copy, copyButton } from "./clipboard.js";
import { byId, count, element, icon, patch } from "./dom.js";
import { markdown } from "./markdown.js";

const ENDINGS = {
  length: "Reached the token limit",
  cancelled: "Stopped",
  error: "Cut short by an error",
};
const NEAR_END_PX = 40;

const transcript = byId("transcript");
const scroller = byId("scroller");
const articles = new WeakMap(); // by turn
let shown = [];
let frame = null;
let mustScroll = false;

export function startTranscript({ onRegenerate }) {
  transcript.addEventListener("click", ({ target }) => {
    const button = target.closest("button");
    if (!button) return;
    if (button.matches(".again")) return onRegenerate();
    const code = button.closest(".code")?.querySelector("code");
    const turn = shown.find((turn) => articles.get(turn)?.contains(button));
    copy(code ? code.textContent : turn.reply.text, button);
  });
}

/** Draws once a frame at most, however fast the tokens come. */
export function showTurns(turns, { scrollToEnd = false } = {}) {
  shown = turns;
  mustScroll ||= scrollToEnd;
  frame ??= requestAnimationFrame(draw);
}

function draw() {
  // Someone who has scrolled up to read is left there.
  const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
  frame = null;
  shown.forEach((turn, index) => {
    if (!articles.has(turn)) articles.set(turn, articleOf(turn.message));
    const article = articles.get(turn);
    if (transcript.children[index] !== article) {
      transcript.insertBefore(article, transcript.children[index]);
    }
    const isSettled = index < shown.length - 1 && article.ariaBusy === "false";
    if (!isSettled) drawReply(article, turn.reply);
  });
  while (transcript.children.length > shown.length) transcript.lastChild.remove();
  byId("welcome").hidden = shown.length > 0;
  if (follows || mustScroll) scroller.scrollTop = scroller.scrollHeight;
  mustScroll = false;
}

function articleOf({ text, images }) {
  const pictures = images.map((src) => element("img", { src, alt: "Attached image" }));
  const thoughts = element("div", { class: "markdown" });
  const again = element("button", { class: "again" }, icon("again"), "Regenerate");
  return element(
    "article",
    {},
    element("div", { class: "message" }, pictures, text && element("p", { dir: "auto" }, text)),
    element("details", { class: "reasoning" }, element("summary"), thoughts),
    element("div", { class: "reply markdown", dir: "auto" }),
    element("footer", {}, element("span", { class: "facts" }), copyButton("Copy reply"), again),
  );
}

function drawReply(article, reply) {
  const part = (selector) => article.querySelector(selector);
  article.ariaBusy = String(!reply.ending);
  part(".reasoning").hidden = !reply.reasoning.trim();
  part("summary").textContent = reply.ending || reply.text ? "Reasoning" : "Reasoning…";
  patch(part(".reasoning .markdown"), markdown(reply.reasoning));
  patch(part(".reply"), markdown(reply.text));
  part(".facts").textContent = factsOf(reply).filter(Boolean).join(" · ");
}

function factsOf({ ending, tokens, tokensPerSecond, secondsToFirst, cachedTokens }) {
  return [
    ENDINGS[ending],
    tokensPerSecond && `${tokensPerSecond.toFixed(1)} tokens/s`,
    tokens && count(tokens, "token"),
    secondsToFirst && `first in ${secondsToFirst.toFixed(2)} s`,
    cachedTokens && `${count(cachedTokens, "prompt token")} cached`,
  ];
}
