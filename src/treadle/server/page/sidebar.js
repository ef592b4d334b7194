// The list of conversations, and the dialog that renames, exports or deletes one.

import { focusDraft } from "./composer.js";
import { byId, element, iconButton, patch } from "./dom.js";
import { exportJson, exportMarkdown } from "./export.js";
import * as library from "./library.js";
import { showNotice } from "./notice.js";
import { lasting } from "./storage.js";

const DAY_MS = 86_400_000;
const AGES = [
  [0, "Today"],
  [1, "Yesterday"],
  [7, "Last 7 days"],
  [Infinity, "Earlier"],
];

const sidebar = byId("sidebar");
const toggle = byId("toggle-sidebar");
const list = byId("conversations");
const search = byId("search");
const dialog = byId("manage");
const fitsBeside = matchMedia("(min-width: 1100px)"); // as in sidebar.css
const hasKeyboard = matchMedia("not (pointer: coarse)"); // elsewhere, focus would bring one up
let summaries = [];
let currentId = null;
let readings = 0; // so that of two slow searches the later wins

export function startSidebar({ onOpen, beforeDelete }) {
  startDrawer();
  startDialog(beforeDelete);
  list.addEventListener("click", (event) => {
    const id = event.target.closest("li")?.dataset.id;
    if (event.target.closest("button")) return manage(id);
    if (!id || event.ctrlKey || event.metaKey || event.shiftKey) return; // a new tab
    event.preventDefault();
    closeDrawer();
    if (hasKeyboard.matches) focusDraft();
    onOpen(id);
  });
  search.addEventListener("input", refresh);
  search.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && search.value) event.stopPropagation(); // it clears, and no more
  });
  byId("export-all").addEventListener("click", () => {
    report(library.allIds().then(exportJson), "exported");
  });
  library.onChange(refresh);
  refresh();
}

export function markCurrent(id) {
  currentId = id;
  draw();
}

function startDrawer() {
  toggle.addEventListener("click", () => {
    setOpen(sidebar.hidden);
    if (fitsBeside.matches) lasting.write("sidebar", !sidebar.hidden);
    else if (!sidebar.hidden) sidebar.focus();
  });
  for (const id of ["scrim", "new-chat", "toggle-engine"]) {
    byId(id).addEventListener("click", closeDrawer);
  }
  sidebar.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || fitsBeside.matches) return;
    event.preventDefault();
    closeDrawer();
    toggle.focus();
  });
  const layOut = () => setOpen(fitsBeside.matches && lasting.read("sidebar", true));
  fitsBeside.addEventListener("change", layOut);
  layOut();
}

function setOpen(isOpen) {
  sidebar.hidden = !isOpen;
  toggle.ariaExpanded = String(isOpen);
}

function closeDrawer() {
  if (!fitsBeside.matches) setOpen(false);
}

function startDialog(beforeDelete) {
  const { title } = dialog.querySelector("form").elements;
  dialog.addEventListener("close", async () => {
    const [id, name] = [dialog.dataset.id, title.value.trim()];
    const choice = dialog.returnValue; // empty after Esc
    if (choice === "delete") {
      await beforeDelete(id);
      await report(library.remove(id), "deleted");
      (sidebar.hidden ? toggle : sidebar).focus();
    } else if (choice && name && name !== title.defaultValue) {
      await report(library.rename(id, name), "renamed");
    }
    if (choice === "markdown") report(exportMarkdown(id), "exported");
    if (choice === "json") report(exportJson([id]), "exported");
  });
  dialog.querySelector("[value=delete]").addEventListener("click", (event) => {
    if (!confirm(`Delete “${title.defaultValue}” for good?`)) event.preventDefault();
  });
}

function manage(id) {
  const { title } = dialog.querySelector("form").elements;
  title.value = title.defaultValue = summaries.find((summary) => summary.id === id).title;
  dialog.dataset.id = id;
  dialog.returnValue = "";
  dialog.showModal();
  if (!hasKeyboard.matches) return;
  title.focus();
  title.select();
}

const report = (work, done) =>
  work.catch((error) => showNotice(`The conversation could not be ${done}: ${error.message}`));

async function refresh() {
  const reading = ++readings;
  const found = await library.list(search.value.trim());
  if (reading !== readings) return;
  summaries = found;
  draw();
}

function draw() {
  const midnight = new Date().setHours(0, 0, 0, 0);
  const ageOf = ({ updated }) => AGES.find(([days]) => updated >= midnight - days * DAY_MS)[1];
  const groups = [...Map.groupBy(summaries, ageOf)].flatMap(([age, some]) => [
    element("h2", {}, age),
    element("ul", {}, some.map(rowOf)),
  ]);
  const nothing = search.value.trim() ? "Nothing found." : "No conversations yet.";
  patch(list, groups.length ? groups : [element("p", {}, nothing)]);
  byId("export-all").hidden = !groups.length;
}

function rowOf({ id, title, excerpt }) {
  const link = element(
    "a",
    { href: `#${id}`, "aria-current": id === currentId ? "page" : undefined },
    element("span", { dir: "auto" }, title),
    excerpt && element("small", { dir: "auto" }, excerpt),
  );
  const label = "Rename, export or delete";
  const dots = iconButton("dots", label, { "aria-label": `${label} ${title}` });
  return element("li", { "data-id": id }, link, dots);
}
