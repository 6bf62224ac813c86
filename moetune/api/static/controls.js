// The header's fields: what is typed goes to the address, and the address back to them.

import { choose, chosen, ofSearch } from "./address.js";
import { byId, setOptions } from "./elements.js";

const TYPING_MS = 250;
const typing = new Map(); // by field, the timer of text that is not yet in the address

// One visit to a field is one step for Back, however many keys are pressed.
function onTyping(id, changes) {
  const field = byId(id);
  let replace = false;
  field.onfocus = () => (replace = false);
  addEventListener("popstate", () => (replace = false));
  field.oninput = () => {
    clearTimeout(typing.get(id));
    typing.set(id, setTimeout(() => {
      choose(changes(field.value), { replace });
      typing.delete(id);
      replace = true;
    }, TYPING_MS));
  };
}

export function connectControls() {
  byId("device").oninput = (event) => choose(ofSearch({ device: event.target.value }));
  onTyping("search", (filter) => ofSearch({ filter }));
  onTyping("triton", (triton) => ({ triton, stale_page: null }));
}

let devices = [];

export function drawControls(overview) {
  const { device = "", filter = "", triton = "" } = chosen();
  devices = overview?.devices ?? devices;
  const names = device && !devices.includes(device) ? [device, ...devices] : devices;
  setOptions("device", [["", "All devices"], ...names.map((name) => [name, name])], device);
  if (!typing.has("search")) byId("search").value = filter;
  if (!typing.has("triton")) byId("triton").value = triton;
  if (overview) byId("triton").placeholder = overview.installed_triton ?? "unknown";
}
