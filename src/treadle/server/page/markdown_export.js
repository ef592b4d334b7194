// A conversation as a Markdown document. Other programs show it, and they may run HTML and fetch
// images, so whatever is only text on the page is only text there too.

import { parseMarkdown } from "./api.js";

// The start of HTML, of an image, of a link that the page would refuse, or of a link's definition.
const ACTIVE = /<(?!https?:)[a-z!?/]|!\[|\]\((?!https?:|mailto:)|\]:/gi;
const FENCE = /```|~~~/;

export async function markdownOf(conversation) {
  const parts = [`# ${escaped(conversation.title)}`];
  for (const { message, reply } of conversation.turns()) {
    parts.push(
      "## You",
      ...message.images.map((url) => `![Attached image](${url})`),
      message.text && fenced(message.text, "text"),
      `## ${escaped(reply.model ?? "Model")}`,
      (await isInert(reply.text)) ? reply.text : fenced(reply.text, "markdown"),
    );
  }
  return `${parts.filter(Boolean).join("\n\n")}\n`;
}

const escaped = (line) => line.replace(/[\\`*_~[\]<>&#$]/g, "\\$&");

function fenced(text, language) {
  const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${fence}${language}\n${text}\n${fence}`;
}

/** Whether all that is active is inside code, and no open fence would swallow the next turn. */
async function isInert(text) {
  if (!countActive(text) && !FENCE.test(text)) return true;
  const tree = await parseMarkdown(`${text}\n\n***`).catch(() => null);
  if (tree?.blocks.at(-1)[0] !== "hr") return false;
  return countActive(tree.blocks.flatMap(codeIn).join("\n")) === countActive(text);
}

const countActive = (text) => text.match(ACTIVE)?.length ?? 0;

const textOf = (node) => (typeof node === "string" ? node : node.slice(2).map(textOf).join(""));

function codeIn(node) {
  if (typeof node === "string") return [];
  return node[0] === "code" ? [textOf(node)] : node.slice(2).flatMap(codeIn);
}
