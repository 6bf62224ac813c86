// The list of tuning runs, which holds those that left no config too.

import { chosen, ofLayer, ofRun } from "../address.js";
import { chip, html, link, show } from "../elements.js";
import { number, shortId, when } from "../format.js";
import { current, pager, table } from "../lists.js";

const choice = (run) => ({ ...ofLayer(run.layer), ...ofRun(run.id) });

const state = (run) => [
  run.trials && run.failed === run.trials ? chip("all failed", "bad") : null,
  run.finished ? null : chip("unfinished", "warn"),
];

export function drawRuns({ runs, page }, openId) {
  const columns = {
    Run: (run) => link(choice(run), html("code", { title: run.id }, shortId(run.id))),
    Started: (run) => when(run.started_at),
    Device: (run) => run.layer.device,
    Layer: (run) => run.sizes,
    Kernel: (run) => run.kernel,
    Origin: (run) => run.origin,
    "#Trials": (run) => number(run.trials),
    "#Failed": (run) => number(run.failed),
    "": state,
  };
  const empty = chosen().device || chosen().filter ? "No run matches." : "No run is stored.";
  const marks = (run) => current(run.id === openId);
  show("runs", table(columns, runs, { empty, choice, marks }), pager("runs_page", page));
}
