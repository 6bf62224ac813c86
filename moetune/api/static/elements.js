// The page is built from these alone. Strings become text nodes, so stored text is never markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child != null));
  return node;
}

export const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const note = (text) => html("p", { class: "note" }, text);

export const chip = (text, warn = false) => html("span", { class: warn ? "chip warn" : "chip" }, text);

export const number = (value, digits = 0) =>
  value?.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits }) ?? "–";

// `columns` maps each heading to its cell's content; a heading that starts with # holds numbers.
export function table(columns, rows, { empty, total = rows.length, decorate = () => {} }) {
  if (!rows.length) return [note(empty)];
  const headings = Object.keys(columns);
  const style = (heading) => (heading.startsWith("#") ? { class: "number" } : {});
  const head = html("tr", {}, headings.map((h) => html("th", style(h), h.replace(/^#/, ""))));
  const body = rows.map((row) => {
    const line = html("tr", {}, headings.map((h) => html("td", style(h), columns[h](row))));
    decorate(line, row);
    return line;
  });
  const rest = total > rows.length ? [note(`The first ${number(rows.length)} of ${number(total)}.`)] : [];
  return [html("table", {}, html("thead", {}, head), html("tbody", {}, body)), ...rest];
}
