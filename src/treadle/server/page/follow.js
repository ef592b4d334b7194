// Keeps the end of the conversation in view, until the reader scrolls up.

import { focusDraft } from "./composer.js";
import { byId } from "./dom.js";

const AT_END_PX = 2; // positions are rounded
const NEAR_END_PX = 40; // on the way down, since the end moves

const scroller = byId("scroller");
const button = byId("to-end");
let follows = true;
let lastTop = 0;

// Only the reader's movement decides. The distance to the end also grows by itself, with every
// block that arrives, image that loads and line that the composer gains.
function adjust() {
  const moved = scroller.scrollTop - lastTop;
  const left = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
  if (left <= AT_END_PX || (moved > 0 && left <= NEAR_END_PX)) follows = true;
  else if (moved < 0) follows = false;
  lastTop = scroller.scrollTop;
  button.hidden = follows;
}

export function followEnd() {
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  follows = button.hidden = true;
}

/** For when the reader opens something, and would not want it to slide away. */
export function stopFollowing() {
  follows = false;
}

const resizes = new ResizeObserver(() => {
  adjust();
  if (follows) followEnd();
});
resizes.observe(scroller);
resizes.observe(byId("transcript"));
scroller.addEventListener("scroll", adjust);
button.addEventListener("click", (event) => {
  followEnd();
  if (!event.detail) focusDraft(); // from the keyboard, whose focus would go with the button
});
