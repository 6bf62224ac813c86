// All that the user chooses is kept in the page's address, so that links, reload and Back work.

const LAYER = "layer.";
const listeners = [];

export const query = (parameters) =>
  new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null && value !== ""));

// `layer` is null, or an object of the parameters named "layer.device", "layer.experts" and so on.
export function chosen() {
  const all = [...new URLSearchParams(location.search)];
  const ofLayer = all.filter(([name]) => name.startsWith(LAYER));
  const layer = Object.fromEntries(ofLayer.map(([name, value]) => [name.slice(LAYER.length), value]));
  const others = Object.fromEntries(all.filter(([name]) => !name.startsWith(LAYER)));
  return { ...others, layer: ofLayer.length ? layer : null };
}

export function addressWith(changes) {
  const { layer, ...others } = { ...chosen(), ...changes };
  const ofLayer = Object.entries(layer ?? {}).map(([name, value]) => [LAYER + name, value]);
  return `?${query({ ...others, ...Object.fromEntries(ofLayer) })}`;
}

// With `replace`, Back skips the state that is left.
export function choose(changes, { replace = false } = {}) {
  const address = addressWith(changes);
  if (address === addressWith({})) return;
  history[replace ? "replaceState" : "pushState"](null, "", address);
  for (const listener of listeners) listener();
}

export function onChoice(listener) {
  listeners.push(listener);
  addEventListener("popstate", listener);
}

export const isSameLayer = (one, other) =>
  String(query(one ?? {})) === String(query(other ?? {}));

// A choice undoes the choices that were made within the one before it.
export const ofTokens = (T) => ({ T, trials_page: null });
export const ofRun = (run) => ({ run, ...ofTokens(null) });
export const ofLayer = (layer) => ({ layer, history_page: null, ...ofRun(null) });
export const ofSearch = (search) => ({
  ...search, layers_page: null, stale_page: null, runs_page: null, misses_page: null, ...ofLayer(null),
});
