// Where a message is written: its text, its images, and the send and stop buttons.

import { byId, element, iconButton, submitOnEnter } from "./dom.js";
import { showNotice } from "./notice.js";
import { perTab } from "./storage.js";

const DOUBLE_CLICK_MS = 400;

const form = byId("composer");
const draft = byId("draft");
let images = []; // data URLs
let isBusy = false;

export function startComposer({ onSend, onStop }) {
  draft.value = perTab.read("draft", "");
  draft.addEventListener("input", textChanged);
  submitOnEnter(draft);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const message = !isBusy && takeDraft();
    if (message) onSend(message);
  });
  ignoreSecondClicks(byId("send"), byId("stop"));
  byId("stop").addEventListener("click", (event) => {
    focusDraft();
    if (!event.defaultPrevented) onStop();
  });
  document.addEventListener("keydown", (event) => {
    const isTaken = event.defaultPrevented || document.querySelector("dialog[open]");
    if (event.key === "Escape" && !event.isComposing && !isTaken) onStop();
  });
  window.addEventListener("beforeunload", (event) => {
    if (images.length) event.preventDefault(); // only the draft's text would come back
  });
  acceptFiles();
  textChanged();
}

/** Send and Stop take each other's place, so a double click on one would land on the other. */
function ignoreSecondClicks(...buttons) {
  let last = -Infinity;
  for (const button of buttons) {
    button.addEventListener("click", (event) => {
      if (!event.detail) return; // from the keyboard
      // A double tap is not counted in `detail` everywhere.
      const isSoon = event.pointerType !== "mouse" && event.timeStamp - last < DOUBLE_CLICK_MS;
      if (event.detail > 1 || isSoon) event.preventDefault();
      else last = event.timeStamp;
    });
  }
}

export function setBusy(busy) {
  isBusy = busy;
  if (document.activeElement === byId(busy ? "send" : "stop")) focusDraft();
  byId("send").hidden = busy;
  byId("stop").hidden = !busy;
}

export const focusDraft = () => draft.focus();

/** Empties the composer, and gives its message if it had one. */
export function takeDraft() {
  if (isEmpty()) return null;
  const message = { text: draft.value, images };
  fill("", []);
  return message;
}

/** Puts a message in the composer, before whatever is there already. */
export function addToDraft(message) {
  fill([message.text, draft.value].filter(Boolean).join("\n\n"), [...message.images, ...images]);
}

const isEmpty = () => !draft.value.trim() && !images.length;

function fill(text, pictures) {
  draft.value = text;
  setImages(pictures);
  textChanged();
  draft.focus();
}

function textChanged() {
  perTab.write("draft", draft.value);
  // If the composer shrank while it is measured, the conversation would scroll.
  form.style.minHeight = `${form.offsetHeight}px`;
  draft.style.height = "";
  if (draft.value && draft.scrollHeight) draft.style.height = `${draft.scrollHeight}px`;
  form.style.minHeight = "";
  byId("send").disabled = isEmpty();
}

function setImages(pictures) {
  images = pictures;
  byId("attachments").replaceChildren(...images.map(thumbnail));
  byId("send").disabled = isEmpty();
}

function thumbnail(url, index) {
  const remove = iconButton("cross", "Remove image");
  remove.addEventListener("click", () => fill(draft.value, images.toSpliced(index, 1)));
  return element("figure", {}, element("img", { src: url, alt: "Attached image" }), remove);
}

function acceptFiles() {
  const picker = byId("files");
  byId("attach").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    attach([...picker.files]);
    picker.value = ""; // so that the same file can be chosen again
  });
  const take = (event, transfer) => {
    if (!transfer.files.length) return;
    event.preventDefault();
    attach([...transfer.files]);
  };
  draft.addEventListener("paste", (event) => {
    // A spreadsheet copies its cells as both text and a picture.
    if (!event.clipboardData.getData("text/plain")) take(event, event.clipboardData);
  });
  document.addEventListener("drop", (event) => take(event, event.dataTransfer));
  document.addEventListener("dragover", (event) => event.preventDefault());
}

async function attach(files) {
  for (const file of files) {
    try {
      const url = await dataUrlOf(file);
      await element("img", { src: url }).decode();
      setImages([...images, url]);
    } catch {
      showNotice(`${file.name} cannot be read as an image.`);
    }
  }
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    if (!file.type.startsWith("image/")) throw new TypeError(file.type);
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = reject;
    reader.readAsDataURL(file);
  });
}
