// Fetches the OpenAPI document, asking for the API key if the server has one, and shows it.
const form = document.querySelector("form");

async function show(key) {
  const response = await fetch("openapi.json", { headers: { Authorization: `Bearer ${key}` } });
  const spec = await response.json();
  if (!response.ok) throw new Error(spec.error.message);
  form.hidden = true;
  const viewer = SwaggerUIBundle({
    spec,
    domNode: document.querySelector("main"),
    validatorUrl: null,
    onComplete: () => key && viewer.preauthorizeApiKey("key", key),
  });
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  show(form.key.value.trim()).catch((error) => {
    form.querySelector("[role=alert]").textContent = error.message;
  });
});

show("").catch(() => {
  form.hidden = false;
  form.key.focus();
});
