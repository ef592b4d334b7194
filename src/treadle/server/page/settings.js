// The settings dialog. Its form is the one copy of the values.

import { byId, element } from "./dom.js";
import { lasting, perTab } from "./storage.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = form.elements;

export const settings = {
  get model() {
    return fields.model.value;
  },
  get system() {
    return fields.system.value.trim();
  },
  get key() {
    return fields.key.value.trim();
  },
  /** The fields are named as the API's parameters. Empty ones are left out. */
  get sampling() {
    const filled = [...fields.sampling.elements].filter((field) => field.value !== "");
    return Object.fromEntries(
      filled.map((field) => [
        field.name,
        field.type === "number" ? field.valueAsNumber : field.value,
      ]),
    );
  },
};

export function startSettings(onClose) {
  const saved = { ...lasting.read("settings", {}), key: perTab.read("key", "") };
  for (const [name, value] of Object.entries(saved)) {
    if (fields[name]) fields[name].value = value;
  }
  show();
  form.addEventListener("input", () => {
    const { key, ...rest } = Object.fromEntries(new FormData(form));
    perTab.write("key", key); // a secret should not outlive the tab
    lasting.write("settings", { ...lasting.read("settings", {}), ...rest });
    show();
  });
  byId("open-settings").addEventListener("click", () => dialog.showModal());
  dialog.addEventListener("close", onClose);
}

export function offerModels(names) {
  const chosen = settings.model || lasting.read("settings", {}).model;
  fields.model.replaceChildren(...names.map((name) => element("option", { value: name }, name)));
  if (names.includes(chosen)) fields.model.value = chosen;
  show();
}

function show() {
  document.documentElement.dataset.theme = fields.theme.value;
  byId("model-name").textContent = settings.model;
}
