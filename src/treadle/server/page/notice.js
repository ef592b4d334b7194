// The error message above the composer.

import { byId, element } from "./dom.js";

const notice = byId("notice");
notice.querySelector(":scope > button").addEventListener("click", clearNotice);

/** `actions` maps the label of a button to what it does. */
export function showNotice(message, actions = {}) {
  const buttons = Object.entries(actions).map(([label, act]) => {
    const button = element("button", {}, label);
    button.addEventListener("click", () => act());
    return button;
  });
  notice.querySelector("p").textContent = message;
  notice.querySelector(".actions").replaceChildren(...buttons);
  notice.hidden = false;
}

export function clearNotice() {
  if (notice.contains(document.activeElement)) byId("draft").focus();
  notice.hidden = true;
}
