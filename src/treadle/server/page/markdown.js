// The Markdown that models write, as nodes. Any prefix of a text is drawn sensibly, and HTML is text.

import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";
import { highlight } from "./highlight.js";
import { inline } from "./inline.js";

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)])(?: {1,4}|$)/;
const DIVIDER_CELL = /^:?-+:?$/;
const MAX_DEPTH = 12; // a model that is stuck in a loop can nest without end

// Each takes the lines and a position, and returns [node, next position] if it begins there.
const BLOCKS = [codeBlock, heading, rule, quote, list, table, paragraph];

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.join("\n"))];
  const nodes = [];
  for (let at = 0; at < lines.length;) {
    if (isBlank(lines[at])) {
      at += 1;
      continue;
    }
    let found;
    for (const block of BLOCKS) found ||= block(lines, at, depth);
    nodes.push(found[0]);
    at = found[1];
  }
  return nodes;
}

const isBlank = (line) => !line.trim();
const indentOf = (line) => line.match(/^ */)[0].length;
const unindent = (line, width) => line.slice(Math.min(width, indentOf(line)));
const beginsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line));

/** The first position from `at` whose line fails the test. */
function skip(lines, at, test) {
  while (at < lines.length && test(lines[at], at)) at += 1;
  return at;
}

function codeBlock(lines, at) {
  const [, indent, fence, language] = lines[at].match(FENCE) ?? [];
  if (!fence) return null;
  const closing = new RegExp(`^ {0,${indent.length + 3}}${fence[0]}{${fence.length},}\\s*$`);
  const end = skip(lines, at + 1, (line) => !closing.test(line));
  const code = lines.slice(at + 1, end).map((line) => unindent(line, indent.length));
  const bar = element("header", {}, element("span", {}, language), copyButton("Copy code"));
  const body = element("pre", {}, element("code", {}, highlight(code.join("\n"), language)));
  return [element("div", { class: "code", dir: "ltr" }, bar, body), end + 1];
}

function heading(lines, at) {
  const [, marks, text] = lines[at].match(HEADING) ?? [];
  return marks && [element(`h${marks.length}`, {}, inline(text)), at + 1];
}

function rule(lines, at) {
  return RULE.test(lines[at]) && [element("hr"), at + 1];
}

function quote(lines, at, depth) {
  const end = skip(lines, at, (line) => QUOTE.test(line));
  const inside = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return end > at && [element("blockquote", {}, blocks(inside, depth + 1)), end];
}

function list(lines, at, depth) {
  const first = lines[at].match(ITEM);
  if (!first) return null;
  const start = first[2];
  const node = element(start ? "ol" : "ul", { start });
  for (
    let item = first;
    item && Boolean(item[2]) === Boolean(start);
    item = lines[at]?.match(ITEM)
  ) {
    if (RULE.test(lines[at])) break;
    // Models indent loosely, so two spaces are enough to put a line inside an item.
    const [{ length: width }, { length: indent }] = item;
    const end = skip(lines, at + 1, (line) => isBlank(line) || indentOf(line) >= indent + 2);
    const rest = lines.slice(at + 1, end).map((line) => unindent(line, width));
    node.append(element("li", {}, blocks([lines[at].slice(width), ...rest], depth + 1)));
    at = end;
  }
  return [node, at];
}

function cellsOf(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function beginsTable(lines, at) {
  const [head, divider] = [lines[at], lines[at + 1] ?? ""];
  if (!head.includes("|") || !divider.includes("|")) return false;
  return cellsOf(divider).every((cell) => DIVIDER_CELL.test(cell));
}

function table(lines, at) {
  if (!beginsTable(lines, at)) return null;
  const alignments = cellsOf(lines[at + 1]).map((cell) =>
    cell.endsWith(":") ? (cell.startsWith(":") ? "center" : "right") : undefined,
  );
  const row = (line, tag) => {
    const cell = (text, column) => element(tag, { class: alignments[column] }, inline(text));
    return element("tr", {}, cellsOf(line).map(cell));
  };
  const end = skip(lines, at + 2, (line) => line.includes("|"));
  const head = element("thead", {}, row(lines[at], "th"));
  const body = element(
    "tbody",
    {},
    lines.slice(at + 2, end).map((line) => row(line, "td")),
  );
  return [element("div", { class: "table" }, element("table", {}, head, body)), end];
}

function paragraph(lines, at) {
  const continues = (line, index) =>
    !(isBlank(line) || beginsBlock(line) || beginsTable(lines, index));
  const end = skip(lines, at + 1, continues);
  return [element("p", {}, inline(lines.slice(at, end).join("\n").trim())), end];
}
