// The warning about conversations that the browser would not store.

import { byId, count } from "./dom.js";
import { exportJson } from "./export.js";
import { onChange, unsaved } from "./library.js";

const warning = byId("unsaved");

export function startWarning() {
  onChange(draw);
  warning.querySelector("button").addEventListener("click", () => exportJson([...unsaved.keys()]));
  window.addEventListener("beforeunload", (event) => {
    if (unsaved.size) event.preventDefault();
  });
}

function draw() {
  const failures = [...unsaved.values()];
  const some = count(failures.length, "conversation");
  const what = failures.every(({ part }) => part === "images") ? `the images of ${some}` : some;
  const text = failures.some(({ error }) => error.name === "QuotaExceededError")
    ? `The browser's storage is full, so ${what} will end with this tab. Delete others for room.`
    : `The browser refuses to store ${what}, which will end with this tab.`;
  const paragraph = warning.querySelector("p");
  if (paragraph.textContent !== text) paragraph.textContent = text; // or it would be read out again
  warning.hidden = !failures.length;
}
