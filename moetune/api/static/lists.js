// Tables, and the links between their pages.

import { choose, chosen } from "./address.js";
import { configLine, configText } from "./config.js";
import { html, link, note } from "./elements.js";
import { number } from "./format.js";

export const PAGE_SIZE = 10;
const MAX_COLUMN_LENGTH = 60;

// `columns` maps each heading to its cell's content; a heading that starts with # holds numbers.
// For a row, `choice` gives what a click on it changes in the address, `marks` its attributes,
// and `below` what goes on a line of its own under it, if anything.
export function table(columns, rows, { empty, choice, marks = () => ({}), below = () => null }) {
  if (!rows.length) return note(empty);
  const headings = Object.keys(columns);
  const style = (heading) => (heading.startsWith("#") ? { class: "number" } : {});
  const head = html("tr", {}, headings.map((h) => html("th", style(h), h.replace(/^#/, ""))));
  const body = rows.flatMap((row) => {
    const lines = [html("tr", marks(row), headings.map((h) => html("td", style(h), columns[h](row))))];
    const more = below(row);
    if (more) lines.push(html("tr", marks(row), html("td", { class: "below", colspan: headings.length }, more)));
    if (choice) for (const line of lines) line.onclick = () => choose(choice(row));
    return lines;
  });
  const whole = html("table", choice ? { class: "choices" } : {}, html("thead", {}, head), html("tbody", {}, body));
  return html("div", { class: "scroll" }, whole);
}

// With each row's config in a last column, or under the row if any would not fit there.
export function tableWithConfigs(columns, heading, configOf, rows, options) {
  const line = (row) => (configOf(row) ? configLine(configOf(row)) : null);
  const isLong = rows.some((row) => configText(configOf(row) ?? {}).length > MAX_COLUMN_LENGTH);
  return isLong ? table(columns, rows, { ...options, below: line }) : table({ ...columns, [heading]: line }, rows, options);
}

export const current = (isCurrent) => (isCurrent ? { "aria-current": "true" } : {});

// The page that the address asks for under `name`.
export const pageNumber = (name) => Math.min(Math.max(parseInt(chosen()[name]) || 1, 1), 1e9);

// For a list that came whole: its rows on the chosen page, and that page as the service would name it.
export function cut(rows, name, size) {
  const page = Math.max(1, Math.min(pageNumber(name), Math.ceil(rows.length / size)));
  return [rows.slice((page - 1) * size, page * size), { number: page, size, total: rows.length }];
}

export function pager(name, { number: page, size, total }) {
  const last = Math.ceil(total / size);
  if (last < 2) return null;
  const step = (text, to) =>
    (to >= 1 && to <= last && to !== page ? link({ [name]: to > 1 ? to : null }, text) : html("span", {}, text));
  const range = `${number((page - 1) * size + 1)}–${number(Math.min(page * size, total))} of ${number(total)}`;
  return html("div", { class: "pager" },
    step("First", 1), step("Previous", page - 1), html("b", {}, range), step("Next", page + 1), step("Last", last));
}
