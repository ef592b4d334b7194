// Builds and updates nodes. Strings only ever become text nodes, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) node.setAttribute(name, value);
  }
  for (const child of children.flat()) {
    if (child) node.append(child);
  }
  return node;
}

export function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  use.setAttribute("href", `#${name}-icon`);
  svg.append(use);
  return svg;
}

/** Replaces the children from `start` on, but keeps what it can, so selections survive a stream. */
export function patch(parent, wanted, start = 0) {
  wanted.forEach((node, index) => {
    const old = parent.childNodes[start + index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old instanceof Text && node instanceof Text && node.data.startsWith(old.data)) {
      old.appendData(node.data.slice(old.length));
    } else if (old.cloneNode().isEqualNode(node.cloneNode())) patch(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
  while (parent.childNodes.length > start + wanted.length) parent.lastChild.remove();
}

export const iconButton = (name, label, more = {}) =>
  element("button", { type: "button", "aria-label": label, title: label, ...more }, icon(name));

/** Enter sends, unless it is with Shift or ends the composition of a character. */
export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export const number = (value) => Math.round(value).toLocaleString("en");

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
