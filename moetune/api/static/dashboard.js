import { chip, html, note, number, table } from "./elements.js";
import { plot } from "./plot.js";

const REFRESH_MS = 5000;
const MAX_CHIPS = 24;
const $ = (id) => document.getElementById(id);
const state = { layer: null, trials: [], drawn: {}, asked: {} };

const when = (seconds) => (seconds ? new Date(seconds * 1000).toLocaleString("sv").slice(0, 16) : "–");
const times = (ratio) => (ratio ? `${number(ratio, 2)}×` : "–");
const configText = (config) => Object.entries(config).map(([name, value]) => `${name}=${value}`).join(" ");
const sizes = (key) =>
  Object.entries(key.op === "grouped_mm"
    ? { G: key.experts, N: key.ffn, K: key.hidden }
    : { E: key.experts, "top-k": key.top_k, H: key.hidden, F: key.ffn })
    .filter(([, value]) => value != null).map(([name, value]) => `${name}=${value}`).join(" ");
const USUAL = ["silu", "experts", "uniform", "", undefined];
const qualifiers = (key) =>
  [key.target, key.dtype, key.activation, key.op, key.routing, key.variant]
    .filter((value) => !USUAL.includes(value)).join(", ");

function setOptions(select, options) {
  const chosen = select.value;
  select.replaceChildren(...options.map(([value, text]) => html("option", { value }, text)));
  if (options.some(([value]) => String(value) === chosen)) select.value = chosen;
}

const query = (parameters) =>
  new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null && value !== ""));

// Draws a view only if the answer is the latest asked for and differs from what is on the page.
async function load(path, parameters, draw) {
  const ticket = (state.asked[path] = Symbol());
  const response = await fetch(`${path}?${query(parameters)}`);
  const text = await response.text();
  if (!response.ok) throw new Error(`${path} answered ${response.status}: ${text}`);
  if (state.asked[path] !== ticket || state.drawn[path] === text) return;
  state.drawn[path] = text;
  draw(JSON.parse(text));
}

function drawOverview({ totals, devices, layers, stale }) {
  setOptions($("device"), [["", "All devices"], ...devices.map((name) => [name, name])]);
  const cards = {
    "Best configs": totals.configs, Layers: totals.layers, Devices: totals.devices,
    "Stale rows": totals.stale, "Queued misses": totals.misses, Snapshot: totals.snapshot,
  };
  $("totals").replaceChildren(...Object.entries(cards).map(([name, value]) =>
    html("div", {}, html("dt", {}, name), html("dd", {}, number(value)))));

  const isChosen = (row) => JSON.stringify(row.layer) === JSON.stringify(state.layer);
  if (!layers.some(isChosen)) state.layer = layers[0]?.layer ?? null;
  const choose = (line, row) => {
    state.layer = row.layer;
    $("coverage").querySelector("[aria-current]")?.removeAttribute("aria-current");
    line.setAttribute("aria-current", "true");
    report(loadLayer);
  };
  $("coverage").replaceChildren(...table({
    Device: (row) => row.layer.device,
    Layer: (row) => sizes(row.layer),
    Kernel: (row) => qualifiers(row.layer),
    "Tuned token counts": (row) => [
      ...row.tokens.slice(0, MAX_CHIPS).map((t) => chip(t, row.stale_tokens.includes(t))),
      row.tokens.length > MAX_CHIPS ? `and ${row.tokens.length - MAX_CHIPS} more` : null,
    ],
    Origin: (row) => row.origins.join(", "),
    "#Against default": (row) => times(row.speedup),
  }, layers, {
    empty: "Nothing here yet. Run moetune tune, moetune import or moetune worker.",
    total: totals.layers,
    decorate(line, row) {
      line.tabIndex = 0;
      if (isChosen(row)) line.setAttribute("aria-current", "true");
      line.onclick = () => choose(line, row);
      line.onkeydown = (event) => event.key === "Enter" && choose(line, row);
    },
  }));

  $("stale").replaceChildren(...table({
    Device: (row) => row.device, Layer: sizes, "#T": (row) => number(row.tokens), Why: (row) => row.reason,
  }, stale, { empty: "No row is stale.", total: totals.stale }));
}

function drawMisses({ misses, total }) {
  $("misses").replaceChildren(...table({
    Device: (miss) => miss.device,
    Layer: (miss) => `${sizes(miss)} (${qualifiers(miss)})`,
    "#T": (miss) => number(miss.tokens),
    "#Requests": (miss) => number(miss.count),
    State: (miss) => [
      chip(miss.state, miss.state === "failed"),
      { leased: miss.worker, failed: miss.error }[miss.state],
    ],
  }, misses, { empty: "No runtime has reported an untuned shape.", total }));
}

function drawLayer({ layer, best, replaced, runs }) {
  $("layer-name").textContent = layer ? `${layer.device}, ${sizes(layer)}` : "";
  const series = (name, field) => ({
    name, style: name, line: true, dots: true,
    points: best.filter((row) => row[field]).map((row) => ({
      x: row.tokens, y: row[field], tip: `T=${row.tokens}: ${name} ${number(row[field], 1)} µs`,
    })),
  });
  const lines = [series("floor", "floor_us"), series("default", "default_us"), series("tuned", "latency_us")];
  $("latency").replaceChildren(...(lines.at(-1).points.length
    ? plot(lines, "tokens, T", "log2") : [note("No measured times.")]));

  const rows = [...best, ...replaced].sort((a, b) => a.tokens - b.tokens);
  $("history").replaceChildren(...table({
    "#T": (row) => number(row.tokens),
    "#Tuned, µs": (row) => number(row.latency_us, 1),
    "#Default, µs": (row) => number(row.default_us, 1),
    "#Floor, µs": (row) => number(row.floor_us, 1),
    Config: (row) => html("code", {}, configText(row.config)),
    Origin: (row) => row.origin,
    Triton: (row) => row.triton ?? "–",
    "#Found": (row) => when(row.created_at),
  }, rows, {
    empty: "No layer is chosen.",
    decorate: (line, row) => line.classList.toggle("replaced", !best.includes(row)),
  }));
  setOptions($("run"), runs.map((run) => [run.id, `${when(run.started_at)}, ${run.origin}`]));
}

function drawTrials() {
  const trials = state.trials.filter((trial) => String(trial.tokens) === $("run-tokens").value);
  if (!trials.length) return $("trials").replaceChildren(note("No trials are stored for this layer."));
  const points = trials.map((trial, index) => {
    const ok = trial.status === "ok";
    const outcome = ok ? `${number(trial.latency_us, 1)} µs` : trial.status;
    const tip = `${outcome}: ${configText(trial.config)}`;
    return { x: index + 1, y: ok ? trial.latency_us : null, final: trial.final, tip };
  });
  const searched = points.filter((p) => p.y && !p.final);
  let best = Infinity;
  const steps = searched.flatMap((p) =>
    [best, (best = Math.min(best, p.y))].filter(Number.isFinite).map((y) => ({ x: p.x, y })));
  $("trials").replaceChildren(...plot([
    { name: "best so far", style: "tuned", line: true, points: steps },
    { name: "trial", style: "trial", dots: true, points: searched },
    { name: "finalist, timed again", style: "floor", dots: true, points: points.filter((p) => p.y && p.final) },
    { name: "failed", style: "failed", dots: true, points: points.filter((p) => !p.y) },
  ], "trial", "count"));
}

const loadRun = () => load("dashboard/trials", { run: $("run").value }, ({ trials }) => {
  state.trials = trials;
  const tokens = [...new Set(trials.map((trial) => trial.tokens))].sort((a, b) => b - a);
  setOptions($("run-tokens"), tokens.map((t) => [t, `T=${t}`]));
  drawTrials();
});

async function loadLayer() {
  await load("dashboard/layer", state.layer ?? {}, drawLayer);
  await loadRun();
}

async function loadAll() {
  const device = $("device").value;
  for (const format of ["json", "csv"]) $(`download-${format}`).href = `v1/table?${query({ device, format, rows: "all" })}`;
  await Promise.all([
    load("dashboard/overview", { device, search: $("search").value, triton: $("triton").value }, drawOverview)
      .then(loadLayer),
    load("v1/misses", { device, limit: 100 }, drawMisses),
  ]);
}

async function report(action) {
  try {
    await action();
    $("error").hidden = true;
  } catch (error) {
    $("error").textContent = `The page may be out of date: ${error.message}`;
    $("error").hidden = false;
  }
}

for (const id of ["device", "search", "triton"]) $(id).oninput = () => report(loadAll);
$("run").oninput = () => report(loadRun);
$("run-tokens").oninput = drawTrials;
for (;;) {
  if (!document.hidden) await report(loadAll);
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
