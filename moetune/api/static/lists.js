// Tables, and the links between their pages.

import { choose, chosen } from "./address.js";
import { html, link, note } from "./elements.js";
import { number } from "./format.js";

export const PAGE_SIZE = 10;

// `columns` maps each heading to its cell's content; a heading that starts with # holds numbers.
// For a row, `choice` gives what a click on it changes in the address, and `marks` its attributes.
export function table(columns, rows, { empty, choice, marks = () => ({}) }) {
  if (!rows.length) return note(empty);
  const headings = Object.keys(columns);
  const style = (heading) => (heading.startsWith("#") ? { class: "number" } : {});
  const head = html("tr", {}, headings.map((h) => html("th", style(h), h.replace(/^#/, ""))));
  const body = rows.map((row) => {
    const line = html("tr", marks(row), headings.map((h) => html("td", style(h), columns[h](row))));
    if (choice) line.onclick = () => choose(choice(row));
    return line;
  });
  const whole = html("table", choice ? { class: "choices" } : {}, html("thead", {}, head), html("tbody", {}, body));
  return html("div", { class: "scroll" }, whole);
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
