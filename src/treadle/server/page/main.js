// Starts the parts of the page.

import { listModels } from "./api.js";
import { startChat } from "./chat.js";
import { addToDraft } from "./composer.js";
import { byId } from "./dom.js";
import { startEngine } from "./engine.js";
import { clearNotice, showNotice } from "./notice.js";
import { offerModels, startSettings } from "./settings.js";

async function findModels() {
  try {
    offerModels(await listModels());
  } catch (error) {
    showNotice(error.message);
  }
}

startSettings(() => {
  clearNotice();
  findModels(); // a new key may open the list
});
startChat();
for (const suggestion of byId("suggestions").children) {
  suggestion.addEventListener("click", () =>
    addToDraft({ text: suggestion.textContent, images: [] }),
  );
}
await findModels();
startEngine();
