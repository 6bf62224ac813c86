// Keeps the page in step with its address and with the service.

import { choose, chosen, onChoice } from "./address.js";
import { connectControls, drawControls } from "./controls.js";
import { byId } from "./elements.js";
import { Feed } from "./feed.js";
import { PAGE_SIZE, pageNumber } from "./lists.js";
import { drawDownloads } from "./views/downloads.js";
import { drawLayer } from "./views/layer.js";
import { drawMisses } from "./views/misses.js";
import { drawOverview } from "./views/overview.js";
import { drawRun, drawRunChoice } from "./views/run.js";
import { drawRuns } from "./views/runs.js";

const REFRESH_MS = 5000;

const overview = new Feed("dashboard/overview", ["totals", "downloads", "coverage", "stale"], update);
const layer = new Feed("dashboard/layer", ["layer-name", "latency", "history"], update);
const run = new Feed("dashboard/trials", ["outcomes", "trials", "trial-list"], update);
const runs = new Feed("dashboard/runs", ["runs"], update);
const misses = new Feed("dashboard/misses", ["misses"], update);
const feeds = [overview, layer, run, runs, misses];

function follow() {
  const choice = chosen();
  const search = { device: choice.device, search: choice.filter, size: PAGE_SIZE };
  const { triton } = choice;
  overview.follow({ ...search, triton, page: pageNumber("layers_page"), stale_page: pageNumber("stale_page") });
  runs.follow({ ...search, page: pageNumber("runs_page") });
  misses.follow({ ...search, page: pageNumber("misses_page") });
  layer.follow(choice.layer && { ...choice.layer, triton }, "No layer is chosen.");
  const runId = choice.run ?? layer.view?.runs[0]?.id;
  const withoutRun = layer.view ? "No run is stored for this layer." : "Waiting for the layer…";
  run.follow(runId ? { run: runId } : null, choice.layer ? withoutRun : "No run is chosen.");
}

// With no layer in the address, that of its run, or else the first one found.
function defaultLayer() {
  return (chosen().run ? run.view?.run : overview.view?.layers[0])?.layer;
}

function drawTrouble() {
  const troubled = feeds.filter((feed) => feed.trouble);
  const shownSince = Math.min(...troubled.filter((feed) => feed.view).map((feed) => feed.answeredAt));
  const sentences = [troubled[0]?.trouble];
  if (Number.isFinite(shownSince)) {
    sentences.push(`What is shown dates from ${new Date(shownSince * 1000).toLocaleTimeString("sv")}.`);
  }
  if (overview.view?.is_following === false) {
    sentences.push("The service cannot read its database, and shows the table that it last read.");
  }
  byId("error").textContent = sentences.join(" ").trim();
  byId("error").hidden = !byId("error").textContent;
}

function update() {
  follow();
  if (!chosen().layer && defaultLayer()) return choose({ layer: defaultLayer() }, { replace: true });
  drawControls(overview.view);
  drawRunChoice(layer.view?.runs ?? [], run.view);
  if (overview.view) {
    drawOverview(overview.view);
    drawDownloads(overview.view.downloads);
  }
  if (layer.view) drawLayer(layer.view);
  if (run.view) drawRun(run.view);
  if (runs.view) drawRuns(runs.view, run.view?.run?.id);
  if (misses.view) drawMisses(misses.view);
  drawTrouble();
}

function refresh() {
  if (!document.hidden) for (const feed of feeds) feed.refresh();
}

connectControls();
onChoice(update);
addEventListener("resize", update);
document.addEventListener("visibilitychange", refresh);
setInterval(refresh, REFRESH_MS);
update();
