// The model picker. With `serve --on-demand`, a model may be unloaded, loading or loaded.

import { listModels, loadModel } from "./api.js";
import { byId, element, patch } from "./dom.js";
import { clearNotice, showNotice } from "./notice.js";
import { remember, remembered } from "./settings.js";

const LOADING_POLL_MS = 500;
const IDLE_POLL_MS = 15_000; // other clients load models too, and idle ones are unloaded
const SETTLE_MS = 400; // arrow keys pass through the models on the way to the one that is meant
const STATES = { loading: "Loading…", unloaded: "Not loaded" };

const picker = byId("model");
const listeners = [];
const requested = new Set(); // the names that this tab is waiting for
let cards = []; // as /v1/models gives them
let wanted = remembered("model");
let poll, settling;

export const onModelsChange = (listener) => listeners.push(listener);

export const chosenModel = () => cards.find(({ id }) => id === picker.value);

export const contextOf = (name) => cards.find(({ id }) => id === name)?.max_model_len;

export const isLoading = (name) =>
  requested.has(name) || cards.some(({ id, state }) => id === name && state === "loading");

export function startPicker() {
  picker.addEventListener("change", () => {
    wanted = picker.value;
    remember("model", wanted);
    clearNotice();
    draw();
    clearTimeout(settling);
    settling = setTimeout(load, SETTLE_MS);
  });
  document.addEventListener("visibilitychange", refresh);
}

/** Chooses a model, if the server has it, without loading it. */
export function preferModel(name) {
  if (name && (!cards.length || cards.some(({ id }) => id === name))) wanted = name;
  draw();
}

export async function findModels() {
  schedule(IDLE_POLL_MS);
  cards = (await listModels()).filter(({ tasks }) => tasks?.includes("generate") ?? true);
  if (cards.some(({ id }) => isLoading(id))) schedule(LOADING_POLL_MS);
  draw();
  return cards;
}

/** Looks again soon, since a request that has just been sent may be loading its model. */
export const expectLoad = () => schedule(LOADING_POLL_MS);

function schedule(ms) {
  clearTimeout(poll);
  poll = setTimeout(refresh, ms);
}

async function refresh() {
  if (!document.hidden) await findModels().catch(() => {}); // the next message reports it
}

async function load() {
  const { id, state } = chosenModel() ?? {};
  if (state !== "unloaded") return;
  requested.add(id);
  draw();
  await loadModel(id).catch((error) => id === picker.value && showNotice(error.message));
  await refresh();
  requested.delete(id);
  draw();
}

/** A name without its owner, which is all that a phone would have room for, if that is unique. */
function labelOf(name) {
  const last = (id) => id.split("/").at(-1);
  return cards.some(({ id }) => id !== name && last(id) === last(name)) ? name : last(name);
}

function draw() {
  const isLoaded = ({ state = "loaded" }) => state === "loaded";
  const [loaded, others] = [cards.filter(isLoaded), cards.filter((card) => !isLoaded(card))];
  const options = (some) => some.map(({ id }) => element("option", { value: id }, labelOf(id)));
  const group = (label, some) => (some.length ? element("optgroup", { label }, options(some)) : []);
  const groups = [group("Loaded", loaded), group("On this machine", others)].flat();
  patch(picker, others.length ? groups : options(loaded));
  const card = cards.find(({ id }) => id === wanted) ?? loaded[0] ?? others[0];
  picker.value = card?.id;
  picker.title = picker.value;
  picker.parentElement.hidden = !card;
  if (card) wanted = card.id; // another client's load must not change it
  const state = card && (isLoading(card.id) ? "loading" : (card.state ?? "loaded"));
  picker.parentElement.dataset.state = state;
  patch(byId("model-state"), [new Text(STATES[state] ?? "")]);
  listeners.forEach((listener) => listener());
}
