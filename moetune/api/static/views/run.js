// One run: its winner and verdict at each token count, and the trials of the chosen one.

import { choose, chosen, ofRun, ofTokens } from "../address.js";
import { configLine, configText } from "../config.js";
import { byId, chip, html, link, note, setOptions, show } from "../elements.js";
import { layerName, micros, number, shortId, when } from "../format.js";
import { PAGE_SIZE, current, cut, pager, table, tableWithConfigs } from "../lists.js";
import { plot } from "../plot.js";

const VERDICTS = {
  faster: ["good", (winner) => `than the incumbent's ${micros(winner.incumbent_us)}`],
  tie: ["", () => "the incumbent stays"],
  new: ["good", () => "no incumbent could run"],
  "not stored": ["plain", () => "this is the fastest finalist"],
  undecided: ["warn", () => "no config has come through the finals"],
  failed: ["bad", () => "every trial failed"],
};

function verdict(outcome) {
  const [tone, explain] = VERDICTS[outcome.verdict];
  return [chip(outcome.verdict, tone), " ", explain(outcome.winner)];
}

function drawOutcomes(run, outcomes, tokens) {
  const choice = (outcome) => ({ ...ofRun(run.id), ...ofTokens(outcome.tokens) });
  const columns = {
    "#T": (outcome) => link(choice(outcome), outcome.tokens),
    Verdict: verdict,
    "#Winner, µs": ({ winner }) => number(winner?.latency_us, 1),
    "#Noise, µs": ({ winner }) => number(winner?.noise_us, 1),
    "#Trials": (outcome) => number(outcome.trials),
    "#Failed": (outcome) => number(outcome.failed),
  };
  const facts = [layerName(run), run.origin, `Triton ${run.triton ?? "unknown"}`, run.finished ? "finished" : "unfinished"];
  const marks = (outcome) => current(outcome.tokens === tokens);
  const options = { empty: "No trial of this run is stored.", choice, marks };
  show("outcomes",
    html("p", { class: "note" }, html("code", { id: "run-id" }, run.id), ` · ${facts.join(" · ")}`),
    tableWithConfigs(columns, "Winner", ({ winner }) => winner?.config, outcomes, options));
}

const result = (trial) => (trial.status === "ok" ? micros(trial.latency_us) : trial.status.replaceAll("_", " "));

function drawPlot(trials) {
  const points = trials.map((trial) => ({
    x: trial.place,
    y: trial.status === "ok" ? trial.latency_us : null,
    final: trial.final,
    tip: `${result(trial)}: ${configText(trial.config)}`,
  }));
  const searched = points.filter((p) => p.y && !p.final);
  if (!points.some((p) => p.y)) return show("trials", note("No trial has a time."));
  let best = Infinity;
  const steps = searched.flatMap((p) =>
    [best, (best = Math.min(best, p.y))].filter(Number.isFinite).map((y) => ({ x: p.x, y })));
  show("trials", plot([
    { name: "best so far", style: "tuned", line: true, points: steps },
    { name: "trial", style: "trial", dots: true, points: searched },
    { name: "finalist, timed again", style: "floor", dots: true, points: points.filter((p) => p.y && p.final) },
    { name: "failed", style: "failed", dots: true, points: points.filter((p) => !p.y) },
  ], "trial", "count"));
}

// Failures come first, since the plot cannot say why they failed.
function drawList(trials, tokens) {
  const failedFirst = trials.toSorted((a, b) => (a.status === "ok") - (b.status === "ok"));
  const [rows, page] = cut(failedFirst, "trials_page", PAGE_SIZE);
  const columns = {
    "#Trial": (trial) => trial.place,
    Stage: (trial) => (trial.final ? "finals" : "search"),
    Result: (trial) => (trial.status === "ok" ? result(trial) : chip(result(trial), "bad")),
    Config: (trial) => configLine(trial.config),
  };
  const below = (trial) => (trial.detail ? html("pre", { class: "reason" }, trial.detail) : null);
  show("trial-list",
    html("h3", {}, `Trials at T=${tokens}, failures first`),
    table(columns, rows, { empty: "This run has no trial at that token count.", below }),
    pager("trials_page", page));
}

const chosenTokens = (outcomes) => Number(chosen().T) || outcomes.at(-1)?.tokens;

export function drawRun({ run, outcomes, trials }) {
  if (!run) {
    for (const id of ["outcomes", "trials"]) show(id, note(`There is no run ${chosen().run}.`));
    return show("trial-list");
  }
  const tokens = chosenTokens(outcomes);
  const tried = trials.filter((trial) => trial.tokens === tokens).map((trial, index) => ({ ...trial, place: index + 1 }));
  drawOutcomes(run, outcomes, tokens);
  drawPlot(tried);
  if (tokens) drawList(tried, tokens);
  else show("trial-list");
}

// `runs` are the layer's, and `view` is the open run's, or null while that is on its way.
export function drawRunChoice(runs, view) {
  const id = chosen().run ?? runs[0]?.id;
  const listed = view?.run && !runs.some((run) => run.id === id) ? [view.run, ...runs] : runs;
  setOptions("run", listed.map((run) => [run.id, `${shortId(run.id)}, ${when(run.started_at)}, ${run.origin}`]), id);
  const outcomes = view?.outcomes ?? [];
  setOptions("run-tokens", outcomes.map(({ tokens }) => [tokens, `T=${tokens}`]), chosenTokens(outcomes));
  byId("run").oninput = (event) => choose(ofRun(event.target.value));
  byId("run-tokens").oninput = (event) => choose({ ...ofRun(id), ...ofTokens(event.target.value) });
}
