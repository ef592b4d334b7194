// Where a message is written: its text, its images, and the send and stop buttons.

import { byId, element, icon } from "./dom.js";
import { showNotice } from "./notice.js";
import { perTab } from "./storage.js";

const form = byId("composer");
const draft = byId("draft");
let images = []; // data URLs
let isBusy = false;

export function startComposer({ onSend, onStop }) {
  draft.value = perTab.read("draft", "");
  draft.addEventListener("input", textChanged);
  draft.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (isBusy || isEmpty()) return;
    const message = { text: draft.value, images };
    fill("", []);
    onSend(message);
  });
  byId("stop").addEventListener("click", onStop);
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !byId("settings").open) onStop();
  });
  acceptFiles();
  textChanged();
}

export function setBusy(busy) {
  isBusy = busy;
  byId("send").hidden = busy;
  byId("stop").hidden = !busy;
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
  draft.style.height = "";
  if (draft.value && draft.scrollHeight) draft.style.height = `${draft.scrollHeight}px`;
  byId("send").disabled = isEmpty();
}

function setImages(pictures) {
  images = pictures;
  byId("attachments").replaceChildren(...images.map(thumbnail));
  byId("send").disabled = isEmpty();
}

function thumbnail(url, index) {
  const remove = element("button", { type: "button", "aria-label": "Remove image" }, icon("cross"));
  remove.addEventListener("click", () => setImages(images.toSpliced(index, 1)));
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
