// The page is built from these alone. Strings become text nodes, so stored text is never markup.

import { addressWith, choose } from "./address.js";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child != null));
  return node;
}

export const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const byId = (id) => document.getElementById(id);

// Leaves a part alone if it would be the same, which keeps its focus, scrolling and selected text.
export function show(id, ...children) {
  const part = byId(id), drawn = fill(part.cloneNode(), {}, children);
  if (!part.isEqualNode(drawn)) part.replaceChildren(...drawn.childNodes);
}

export const note = (text) => html("p", { class: "note" }, text);

// `tone` is "", "good", "warn", "bad" or "plain".
export const chip = (text, tone = "") => html("span", { class: `chip ${tone}` }, text);

// A real link, which can be copied or opened in a new tab; a plain click changes the page in place.
export function link(changes, ...children) {
  const anchor = html("a", { href: addressWith(changes) }, ...children);
  anchor.onclick = (event) => {
    event.stopPropagation();
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    choose(changes);
  };
  return anchor;
}

export function setOptions(id, options, value) {
  show(id, options.map(([value, text]) => html("option", { value }, text)));
  byId(id).value = value;
}
