// One layer: its latency against tokens, and its best configs with their history.

import { ofRun, ofTokens } from "../address.js";
import { chip, html, link, note, show } from "../elements.js";
import { layerName, micros, number, shortId, when } from "../format.js";
import { cut, pager, tableWithConfigs } from "../lists.js";
import { plot } from "../plot.js";

const HISTORY_PAGE_SIZE = 20;
const TONES = { best: "good", shipped: "", replaced: "plain", "rolled back": "warn", withdrawn: "bad" };

function line(name, style, rows, field) {
  const point = (row) => ({ x: row.tokens, y: row[field], tip: `T=${row.tokens}: ${name} ${micros(row[field])}` });
  return { name, style, line: true, dots: true, points: rows.filter((row) => row[field]).map(point) };
}

// Times under different compilers do not compare, so each Triton release has lines of its own.
function drawLatency(rows) {
  const timed = rows.filter((row) => row.latency_us);
  if (!timed.length) return show("latency", note("No measured times."));
  const releases = [...Map.groupBy(timed, (row) => row.release)]
    .sort(([, some], [, others]) => others.length - some.length); // a canary does not take the usual colours
  const lines = releases.flatMap(([release, own], index) => {
    const suffix = releases.length > 1 ? `, Triton ${release || "unknown"}` : "";
    const shade = `release-${Math.min(index, 2)}`;
    return [
      line(`default${suffix}`, `default ${shade}`, own, "default_us"),
      line(`tuned${suffix}`, `tuned ${shade}`, own, "latency_us"),
    ];
  });
  const onePerTokens = [...new Map(timed.map((row) => [row.tokens, row])).values()];
  show("latency", plot([line("floor", "floor", onePerTokens, "floor_us"), ...lines], "tokens, T", "log2"));
}

function drawHistory(all, runs) {
  const runOf = ({ run_id, tokens }) => {
    const id = run_id && html("code", { title: run_id }, shortId(run_id));
    return runs.some((run) => run.id === run_id) ? link({ ...ofRun(run_id), ...ofTokens(tokens) }, id) : id ?? "–";
  };
  const columns = {
    "#T": (row) => row.tokens,
    State: (row) => [
      chip(row.state, TONES[row.state]),
      row.stale ? html("span", { title: row.stale }, chip("stale", "warn")) : null,
    ],
    Triton: (row) => row.triton ?? "–",
    "#Tuned, µs": (row) => number(row.latency_us, 1),
    "#Default, µs": (row) => number(row.default_us, 1),
    "#Floor, µs": (row) => number(row.floor_us, 1),
    Origin: (row) => row.origin,
    Found: (row) => when(row.created_at),
    Run: runOf,
  };
  const [rows, page] = cut(all.toSorted((a, b) => a.tokens - b.tokens), "history_page", HISTORY_PAGE_SIZE);
  const marks = (row) => (["best", "shipped"].includes(row.state) ? {} : { class: "former" });
  const options = { empty: "No config is stored for this layer.", marks };
  show("history", tableWithConfigs(columns, "Config", (row) => row.config, rows, options), pager("history_page", page));
}

export function drawLayer(view) {
  show("layer-name", view.layer ? layerName(view) : "Nothing is stored for the layer in this address.");
  drawLatency(view.best.length ? view.best : view.shipped);
  drawHistory([...view.best, ...view.shipped, ...view.replaced], view.runs);
}
