// Markdown within a block: code, links and emphasis.

import { element } from "./dom.js";

// Lengths are bounded, so that a long run of one character cannot take quadratic time.
const TOKEN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~#|<>!.+-])/, // not brackets, which after a backslash are LaTeX
    /(?<!`)(?<ticks>`{1,8})(?<code>[^`].{0,2000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]*\)){1,2000})(?: "[^"]{0,500}")?\)/,
    /<(?<bracketed>https?:\/\/[^\s<>]{1,2000})>/,
    /(?<bare>\bhttps?:\/\/(?:[^\s<>()`*]|\([^\s<>()]*\)){1,2000}(?<![.,:;!?'"_\]]))/,
    /(?<marks>\*+|_+|~~)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);
const SAFE_LINK = /^(https?:\/\/|mailto:)/i;
const WORD = /[\p{L}\p{N}]/u;
const MAX_OPEN_MARKS = 8;
const MAX_RUN = 3; // "***" is bold and italic

export function inline(text, { links = true } = {}) {
  const nodes = [];
  const open = []; // runs of marks that may yet be closed: {marks, at}, where `at` is among the nodes
  let done = 0;
  for (const { 0: whole, index, groups } of text.matchAll(TOKEN)) {
    nodes.push(text.slice(done, index));
    done = index + whole.length;
    const url = groups.target ?? groups.bracketed ?? groups.bare;
    if (groups.escaped) nodes.push(groups.escaped);
    else if (groups.code) nodes.push(element("code", {}, groups.code.replace(/^ (.+) $/, "$1")));
    else if (url) nodes.push(links && SAFE_LINK.test(url) ? link(url, groups.label) : whole);
    else emphasise(nodes, open, whole, text[index - 1] ?? " ", text[done] ?? " ");
  }
  nodes.push(text.slice(done));
  return nodes;
}

/** An image becomes a link too: fetching it would tell its host what the model wrote in the URL. */
function link(href, label) {
  const attributes = { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  return element("a", attributes, label ? inline(label, { links: false }) : href);
}

/** A run of marks closes what it can, and what is left of it may open more. */
function emphasise(nodes, open, marks, before, after) {
  // Marks inside a word are not emphasis in snake_case or in 2*3*4.
  const joins = marks[0] === "_" ? WORD : /\d/;
  if (marks.length > MAX_RUN || (joins.test(before) && joins.test(after))) {
    nodes.push(marks);
    return;
  }
  const leansRight = WORD.test(after) && !WORD.test(before);
  const closes = /\S/.test(before) && !(leansRight && open.at(-1)?.marks !== marks);
  while (closes && marks) {
    const index = open.findLastIndex((run) => run.marks[0] === marks[0]);
    if (index < 0) break;
    const run = open[index];
    const width = Math.min(2, run.marks.length, marks.length);
    const tag = marks[0] === "~" ? "del" : width === 2 ? "strong" : "em";
    nodes.push(element(tag, {}, nodes.splice(run.at + 1)));
    nodes[run.at] = run.marks = run.marks.slice(width);
    open.length = run.marks ? index + 1 : index;
    marks = marks.slice(width);
  }
  if (marks && /\S/.test(after) && open.length < MAX_OPEN_MARKS)
    open.push({ marks, at: nodes.length });
  nodes.push(marks);
}
