// Conversations as files to download.

import { element } from "./dom.js";
import * as library from "./library.js";
import { markdownOf } from "./markdown_export.js";

const RELEASE_MS = 60_000; // by when the browser has read the file

/** The branch on show, for people to read. */
export async function exportMarkdown(id) {
  const conversation = await library.open(id);
  download(`${conversation.title}.md`, [await markdownOf(conversation)]);
}

/** Everything: all branches, reasoning and images. */
export async function exportJson(ids) {
  const parts = []; // a Blob each, since all of them may be too long for one string
  let name = "Treadle conversations";
  for (const each of ids) {
    const { id, title, updated, leaf, messages } = await library.open(each);
    const record = { id, title, updated, leaf, messages: [...messages.values()] };
    parts.push(new Blob([parts.length ? ",\n" : "", JSON.stringify(record, null, 2)]));
    if (ids.length === 1) name = title;
  }
  download(`${name}.json`, ['{"version": 1, "conversations": [\n', ...parts, "\n]}\n"]);
}

function download(name, parts) {
  const href = URL.createObjectURL(new Blob(parts, { type: "application/octet-stream" }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), RELEASE_MS);
}
