// The queue of shapes that runtimes asked for and did not get.

import { chosen } from "../address.js";
import { chip, html, show } from "../elements.js";
import { number } from "../format.js";
import { pager, table } from "../lists.js";

const state = (miss) => [
  chip(miss.state, miss.state === "failed" ? "bad" : ""),
  miss.revalidation ? chip("revalidation", "warn") : null,
  html("small", { class: "prose" }, { leased: miss.worker, failed: miss.error }[miss.state]),
];

export function drawMisses({ misses, page }) {
  const columns = {
    Device: (miss) => miss.layer.device,
    Layer: (miss) => [miss.sizes, html("small", {}, miss.kernel)],
    "#T": (miss) => miss.tokens,
    "#Requests": (miss) => number(miss.requests),
    State: state,
  };
  const isFiltered = chosen().device || chosen().filter;
  const empty = isFiltered ? "No queued miss matches." : "No runtime has reported an untuned shape.";
  show("misses", table(columns, misses, { empty }), pager("misses_page", page));
}
