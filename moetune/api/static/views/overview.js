// Totals, coverage and stale rows, of all that the filter finds.

import { chosen, isSameLayer, ofLayer } from "../address.js";
import { chip, html, link, note, show } from "../elements.js";
import { number, times } from "../format.js";
import { current, pager, table } from "../lists.js";

const MAX_CHIPS = 20;
const layerLink = (row) => link(ofLayer(row.layer), row.sizes);

function drawTotals(totals) {
  const cards = {
    "Best configs": totals.configs, Layers: totals.layers, Devices: totals.devices,
    "Stale rows": totals.stale, "Queued misses": totals.misses, Snapshot: totals.snapshot,
  };
  show("totals", Object.entries(cards).map(([name, value]) =>
    html("div", {}, html("dt", {}, name), html("dd", {}, number(value)))));
}

function whyEmpty() {
  const { device, filter } = chosen();
  if (filter?.trim()) return `Nothing matches “${filter.trim()}”${device ? ` on ${device}` : ""}.`;
  if (device) return `No config is stored for ${device}.`;
  return "Nothing here yet. Run moetune tune, moetune import or moetune worker.";
}

function tokenChips({ tokens, stale_tokens, shipped_tokens, withdrawn_tokens }) {
  return html("div", { class: "chips" },
    tokens.slice(0, MAX_CHIPS).map((t) => chip(t, stale_tokens.includes(t) ? "warn" : "")),
    tokens.length > MAX_CHIPS ? `and ${tokens.length - MAX_CHIPS} more ` : null,
    shipped_tokens.map((t) => html("span", { title: "shipped with moetune" }, chip(t, "plain"))),
    withdrawn_tokens.length
      ? html("span", { title: `T=${withdrawn_tokens}` }, chip(`${withdrawn_tokens.length} withdrawn`, "bad"))
      : null);
}

function drawCoverage({ layers, layers_page }) {
  const columns = {
    Device: (row) => row.layer.device,
    Layer: (row) => html("div", { "data-kernel": row.kernel }, layerLink(row)), // for narrow windows
    Kernel: (row) => row.kernel,
    "Token counts": tokenChips,
    Origin: (row) => row.origins.join(", "),
    Triton: (row) => row.tritons.join(", "),
    "#Against default": (row) => times(row.speedup),
  };
  const options = {
    empty: whyEmpty(),
    choice: (row) => ofLayer(row.layer),
    marks: (row) => current(isSameLayer(row.layer, chosen().layer)),
  };
  show("coverage", table(columns, layers, options), pager("layers_page", layers_page));
}

function standard(installed) {
  const typed = chosen().triton?.trim();
  if (typed) return `Judged against Triton ${typed} and the service's kernels.`;
  if (installed) return `Judged against the service's own Triton, ${installed}, and kernels.`;
  return "Judged against the service's kernels. It has no Triton: type yours above to judge that too.";
}

function drawStale({ stale, stale_page, installed_triton }) {
  const columns = {
    Device: (row) => row.device,
    Layer: (row) => [layerLink(row), html("small", {}, row.kernel)],
    "#T": (row) => row.tokens,
    Why: (row) => html("div", { class: "prose" }, row.reason),
  };
  show("stale",
    note(standard(installed_triton)),
    table(columns, stale, { empty: "No row is stale." }),
    pager("stale_page", stale_page));
}

export function drawOverview(view) {
  drawTotals(view.totals);
  drawCoverage(view);
  drawStale(view);
}
