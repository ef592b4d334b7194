// The settings dialog. A value counts once it is valid and entered, and is then stored by itself.

import { byId } from "./dom.js";
import { showNotice } from "./notice.js";
import { lasting, perTab } from "./storage.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = [...form.querySelectorAll("[name]")];
const values = {}; // the last valid text of each field
let isStored = true; // the last change

export const settings = {
  get system() {
    return values.system.trim();
  },
  get key() {
    return values.key.trim();
  },
  /** The fields are named as the API's parameters. Empty ones are left out. */
  get sampling() {
    const filled = [...byId("sampling").elements].filter(({ name }) => values[name] !== "");
    const valueOf = ({ name, type }) => (type === "number" ? Number(values[name]) : values[name]);
    return Object.fromEntries(filled.map((field) => [field.name, valueOf(field)]));
  },
};

export const remembered = (name) => lasting.read("settings", {})[name];

/** Leaves the other settings as they are stored, since another tab may have changed them. */
export function remember(name, value) {
  return lasting.write("settings", { ...lasting.read("settings", {}), [name]: value });
}

export function startSettings(onClose) {
  fields.forEach(restore);
  // A number passes through others as it is typed: "1.5" is invalid for top-p, but "1" is not.
  form.addEventListener("input", ({ target }) => target.type !== "number" && accept(target));
  form.addEventListener("change", ({ target }) => accept(target));
  window.addEventListener("storage", () => {
    const isChanged = ({ name }) => name !== "key" && (remembered(name) ?? "") !== values[name];
    fields.filter(isChanged).forEach(restore);
  });
  byId("open-settings").addEventListener("click", () => dialog.showModal());
  dialog.addEventListener("close", () => {
    for (const field of fields) {
      accept(field);
      field.value = values[field.name];
    }
    onClose();
    if (!isStored) showNotice("The browser refuses to store settings, so they end with this page.");
    isStored = true;
  });
}

function restore(field) {
  field.value = (field.name === "key" ? perTab.read("key") : remembered(field.name)) ?? "";
  if (!field.validity.valid) field.value = "";
  use(field);
}

function accept(field) {
  const { name, value, validity } = field;
  if (!validity.valid || value === values[name]) return;
  use(field);
  // A secret should not outlive the tab.
  isStored = name === "key" ? perTab.write("key", value) : remember(name, value);
}

function use({ name, value }) {
  values[name] = value;
  if (name === "theme") document.documentElement.dataset.theme = value;
}
