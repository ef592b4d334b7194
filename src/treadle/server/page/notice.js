// The error message above the composer.

import { byId } from "./dom.js";

const notice = byId("notice");
notice.querySelector("button").addEventListener("click", clearNotice);

export function showNotice(message) {
  notice.querySelector("p").textContent = message;
  notice.hidden = false;
}

export function clearNotice() {
  notice.hidden = true;
}
