// The engine's panel. It asks the server for views only while someone can see it.

import { engineView } from "./api.js";
import { drawPool, drawRate, drawRequests, drawSteps } from "./charts.js";
import { byId, sleep } from "./dom.js";
import { chosenModel } from "./models.js";
import { lasting } from "./storage.js";
import { Throughput } from "./throughput.js";

const INTERVAL_MS = 500;
const RETRY_MS = 2000;

const panel = byId("engine");
const toggle = byId("toggle-engine");
const fitsBeside = matchMedia("(min-width: 900px)"); // as in engine.css
let isWatching = false;

export function startEngine() {
  toggle.addEventListener("click", () => {
    setOpen(panel.hidden);
    if (fitsBeside.matches) lasting.write("engine", !panel.hidden);
  });
  const layOut = () => setOpen(fitsBeside.matches && lasting.read("engine", true));
  fitsBeside.addEventListener("change", layOut);
  document.addEventListener("visibilitychange", watch);
  layOut();
}

function setOpen(isOpen) {
  panel.hidden = !isOpen;
  toggle.ariaPressed = String(isOpen);
  watch();
}

async function watch() {
  if (isWatching) return;
  isWatching = true;
  const problem = byId("engine-problem");
  let model, throughput;
  while (!panel.hidden && !document.hidden) {
    const { id, state = "loaded" } = chosenModel() ?? {};
    if (!throughput || model !== id) [model, throughput] = [id, new Throughput()];
    let failure = null;
    try {
      if (state === "loaded") draw(await engineView(id), throughput);
    } catch (error) {
      failure = error;
    }
    const isUnloaded = state !== "loaded" || failure?.code === "model_not_loaded";
    problem.textContent = isUnloaded ? "This fills once the model is loaded." : failure?.message;
    problem.classList.toggle("calm", isUnloaded);
    problem.hidden = !isUnloaded && !failure;
    await sleep(failure ? RETRY_MS : INTERVAL_MS);
  }
  isWatching = false;
}

function draw(view, throughput) {
  throughput.add(view);
  drawRate(byId("decode-rate"), throughput.decode);
  drawRate(byId("prefill-rate"), throughput.prefill);
  drawPool(view.pool);
  drawSteps(view.steps);
  drawRequests(view.running, view.waiting);
}
