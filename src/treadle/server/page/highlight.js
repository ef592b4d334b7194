// Colours code by its comments, strings, numbers and keywords, on which most languages agree.

import { element } from "./dom.js";

const KEYWORDS = new Set(
  `and as async await break case catch class const continue def default defer del do done elif else
  enum esac except export extends false False fi finally fn for from func function if impl import in
  interface is lambda let match mut namespace new nil None not null or package pass private pub
  public raise return static struct switch then throw trait true True try type use using var void
  while with yield`.split(/\s+/),
);
const STRING = /"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n])*"|(?<!\w\w)'(?:\\.|[^'\\\n])*'/;

function syntax(names, comment) {
  const parts = { comment, string: STRING, number: /\b\d[\w.]*/, word: /[A-Za-z_]\w*/ };
  const groups = Object.entries(parts).map(([name, part]) => `(?<${name}>${part.source})`);
  const pattern = new RegExp(groups.join("|"), "g");
  return names.split(" ").map((name) => [name, pattern]);
}

const SYNTAXES = new Map([
  ...syntax("python py bash sh shell zsh ruby r perl yaml yml toml", /(?<!\S)#.*/),
  ...syntax(
    "c cpp c++ csharp cuda go java javascript js jsx json kotlin php rust swift typescript ts tsx",
    /\/\/.*|\/\*[^]*?(?:\*\/|$)/,
  ),
]);

export function highlight(code, language) {
  const pattern = SYNTAXES.get(language.toLowerCase());
  const nodes = [];
  let done = 0;
  for (const { 0: text, index, groups } of pattern ? code.matchAll(pattern) : []) {
    const kind = groups.word
      ? KEYWORDS.has(text) && "keyword"
      : Object.keys(groups).find((name) => groups[name]);
    if (!kind) continue;
    nodes.push(code.slice(done, index), element("span", { class: kind }, text));
    done = index + text.length;
  }
  return [...nodes, code.slice(done)];
}
