// The engine's panel. It asks the server for views only while someone can see it.

import { engineView } from "./api.js";
import { drawPool, drawRate, drawRequests, drawSteps } from "./charts.js";
import { byId } from "./dom.js";
import { settings } from "./settings.js";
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
    if (model !== settings.model) [model, throughput] = [settings.model, new Throughput()];
    try {
      draw(await engineView(), throughput);
      problem.hidden = true;
    } catch (error) {
      problem.textContent = error.message;
      problem.hidden = false;
    }
    await new Promise((resolve) => setTimeout(resolve, problem.hidden ? INTERVAL_MS : RETRY_MS));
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
