// The copy buttons.

import { element, icon } from "./dom.js";

const CONFIRMATION_MS = 1500;

export const copyButton = (label) =>
  element(
    "button",
    { class: "copy", "aria-label": label },
    icon("copy"),
    element("span", {}, "Copy"),
  );

export async function copy(text, button) {
  button.lastChild.textContent = (await write(text)) ? "Copied" : "Could not copy";
  setTimeout(() => (button.lastChild.textContent = "Copy"), CONFIRMATION_MS);
}

async function write(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP, only a page on localhost has `navigator.clipboard`.
    const focused = document.activeElement;
    const field = element("textarea", { class: "offscreen", readonly: "" }, text);
    document.body.append(field);
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    focused.focus();
    return copied;
  }
}
