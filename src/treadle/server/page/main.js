// Starts the parts of the page.

import { startChat } from "./chat.js";
import { addToDraft } from "./composer.js";
import { byId } from "./dom.js";
import { startEngine } from "./engine.js";
import { findModels, startPicker } from "./models.js";
import { clearNotice, showNotice } from "./notice.js";
import { startSettings } from "./settings.js";
import { startWarning } from "./unsaved.js";

async function offerModels() {
  try {
    if ((await findModels()).length) return;
    showNotice("The server has no model to chat with. Get one with treadle pull.");
  } catch (error) {
    showNotice(error.message);
  }
}

startSettings(() => {
  clearNotice();
  offerModels(); // a new key may open the list
});
startPicker();
startWarning();
for (const suggestion of byId("suggestions").children) {
  suggestion.addEventListener("click", () =>
    addToDraft({ text: suggestion.textContent, images: [] }),
  );
}
await startChat();
await offerModels();
startEngine();
