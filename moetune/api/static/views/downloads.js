// Links to the table's files, for what the filter finds.

import { byId, html, show } from "../elements.js";
import { ask } from "../feed.js";

const TIMEOUT_S = 120;

// The browser would only say that a refused download failed; the service says why.
async function save(event) {
  event.preventDefault();
  const { href, download } = event.currentTarget;
  show("download-state", `Fetching ${download}…`);
  try {
    const file = URL.createObjectURL(await ask(href, TIMEOUT_S));
    html("a", { href: file, download }).click();
    URL.revokeObjectURL(file);
    show("download-state");
  } catch (error) {
    show("download-state", `No ${download}: ${error.message}`);
  }
}

function button({ format, title, url, file }) {
  const anchor = html("a", { id: `download-${format}`, class: "button", href: url, download: file, title: file }, title);
  anchor.onclick = save;
  return anchor;
}

let drawnLinks = null;

export function drawDownloads({ links, ignored }) {
  const caveat = ignored.length ? html("small", {}, `These ignore the filter's ${ignored.join(" and ")}.`) : null;
  show("downloads", links.length ? ["Download", ...links.map(button), caveat] : []);
  if (JSON.stringify(links) !== drawnLinks) byId("download-state").replaceChildren();
  drawnLinks = JSON.stringify(links);
}
