// Draws the parts of a view of the engine. A request has the same colour in all of them.

import { byId, count, element, number, patch } from "./dom.js";
import { HISTORY } from "./throughput.js";

const MARKS = { "-1": "free", "-2": "cached", "-3": "shared" }; // any other cell is a request's id
const STEPS_SHOWN = 48;
const REQUESTS_SHOWN = 32;
const GOLDEN_ANGLE = 137.5; // keeps the hues of neighbouring ids far apart

function coloured(node, request) {
  node.style.setProperty("--hue", (40 + request * GOLDEN_ANGLE) % 360);
  return node;
}

export function drawRate(gauge, rates) {
  const top = Math.max(1, ...rates);
  const x = (index) => (100 * (index + HISTORY - rates.length)) / (HISTORY - 1);
  const points = rates.map((rate, index) => `L${x(index)} ${29 - (27 * rate) / top}`);
  // The outline closes outside the picture, so only its top is seen.
  const outline = `M-5 35V29H${x(-1)}${points.join("")}H105V35Z`;
  gauge.querySelector("path").setAttribute("d", outline);
  gauge.querySelector("b").textContent = number(rates.at(-1) ?? 0);
}

export function drawPool(pool) {
  const grid = byId("pool");
  if (grid.children.length !== pool.cells.length) {
    grid.replaceChildren(...pool.cells.map(() => element("i")));
    const columns = [16, 32].find((width) => pool.cells.length <= (width * width) / 2) ?? 64;
    grid.style.setProperty("--columns", columns);
  }
  pool.cells.forEach((holder, index) => {
    const cell = grid.children[index];
    const title = `Page ${index * pool.stride}: ${MARKS[holder] ?? `request ${holder}`}`;
    if (cell.title === title) return;
    cell.title = title;
    cell.className = MARKS[holder] ?? "owned";
    if (holder >= 0) coloured(cell, holder);
  });
  for (const kind of ["owned", "shared", "cached", "free"]) {
    byId(`${kind}-pages`).textContent = number(pool[kind]);
  }
  byId("pool-size").textContent =
    `${count(pool.pages, "page")} of ${count(pool.page_size, "token")}`;
  const span = pool.cells.length * pool.stride;
  byId("pool-scale").textContent = [
    span < pool.pages ? `The first ${number(span)} pages. The rest have never been used.` : "",
    pool.stride > 1 ? `One page in ${pool.stride} is shown.` : "",
  ].join(" ");
}

export function drawSteps(steps) {
  const shown = steps.slice(-STEPS_SHOWN);
  // By the square root, or one prompt would flatten all the decoding steps.
  const heightOf = (step) => Math.sqrt(step.prefill_tokens + step.decode_tokens);
  const tallest = Math.max(3, ...shown.map(heightOf));
  const columns = shown.map((step) => {
    const title = `Step ${step.id}: ${describe(step)}`;
    const column = element(
      "div",
      { title, class: step.prefill_tokens ? "prefill" : undefined },
      blocksOf(step),
    );
    column.style.height = `${(100 * heightOf(step)) / tallest}%`;
    return column;
  });
  byId("steps").style.setProperty("--columns", STEPS_SHOWN);
  patch(byId("steps"), columns);
  byId("last-step").textContent = shown.length ? describe(shown.at(-1)) : "none yet";
}

function blocksOf(step) {
  let unlisted = step.prefill_tokens + step.decode_tokens;
  const sized = (block, tokens) => {
    block.style.flexGrow = Math.sqrt(tokens);
    return block;
  };
  const blocks = step.rows.map(([request, tokens]) => {
    unlisted -= tokens;
    return sized(coloured(element("i", { class: "owned" }), request), tokens);
  });
  return unlisted ? [...blocks, sized(element("i", { class: "cached" }), unlisted)] : blocks;
}

const describe = (step) =>
  `${count(step.requests, "request")}, ${step.decode_tokens} decode + ${step.prefill_tokens} prefill`;

export function drawRequests(running, waiting) {
  byId("queue").textContent = `${number(running.length)} running, ${number(waiting)} waiting`;
  const rows = running.slice(0, REQUESTS_SHOWN).map((request) => {
    const known = request.prompt_tokens + request.generated_tokens;
    const progress =
      request.phase === "prefill"
        ? `prefill, ${number(request.computed_tokens)} of ${number(known)}`
        : `decode, ${number(request.prompt_tokens)} + ${number(request.generated_tokens)}`;
    return element(
      "li",
      {},
      coloured(element("i", { class: "owned" }), request.id),
      element("b", {}, `#${request.id}`),
      element("span", {}, progress),
      count(request.pages, "page"),
    );
  });
  const more = running.length - rows.length;
  if (more) rows.push(element("li", {}, `and ${number(more)} more`));
  patch(byId("requests"), rows);
}
