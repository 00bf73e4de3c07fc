// The chosen rows as a table, to copy or download.

import { copyButton } from "./clipboard.js";
import { html } from "./dom.js";
import { count } from "./format.js";

const MOST_SHOWN = 200;
// Text that starts with apostrophes is marked too, so that the marking can always be undone.
const FORMULA = /^(['\s]*[-+=@]|'*[\t\r])/;
const NUMBER = /^[-+](\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?$/i;

/** The data's own cells for `ids`, as {columns, rows}. */
export async function rowsOf({ source, post }, ids, label = "The chosen rows") {
  if (source.fields.dataset) return post(label, "v1/rows", { ids, ...source.fields });
  const { ids: known, attributes = {}, features } = source.fields;
  const rowOf = (id, row = known ? known.indexOf(id) : Number(id)) =>
    [id, ...Object.values(attributes).map((values) => values[row]), ...(features?.[row] ?? [])].map(String);
  return {
    columns: ["id", ...Object.keys(attributes), ...(features ? ["x", "y"] : [])],
    rows: ids.map((id) => rowOf(id)),
  };
}

/** A function from a row's number to what best names it beside its id: its cell in the wordiest column. */
export function namer({ columns, rows }, ids) {
  const wordiness = (column) =>
    rows.reduce((sum, row, index) => sum + (row[column] === ids[index] ? 0 : letters(row[column])), 0);
  const scores = columns.map((_, column) => wordiness(column));
  const best = scores.indexOf(Math.max(...scores));
  return (index) => (scores[best] ? rows[index][best] : undefined);
}

const letters = (cell) => cell.match(/\p{L}/gu)?.length ?? 0;

/** The section for `table`. `added` maps the name of each further column to its numbers. */
export function chosenRows(round, table, added = {}) {
  const unique = (name) => (table.columns.includes(name) ? unique(`dpp_${name}`) : name);
  const columns = [...table.columns, ...Object.keys(added).map(unique)];
  const lines = (show) =>
    table.rows.map((row, index) => [...row, ...Object.values(added).map((values) => show(values[index]))]);
  const text = (separator) => delimited([columns, ...lines(String)], separator);
  const isMarked = [columns, ...table.rows].some((row) => row.some(isFormula));
  const remarks = [
    table.rows.length > MOST_SHOWN && `The first ${MOST_SHOWN} are shown; Copy and Download take all.`,
    isMarked && "Text that a spreadsheet would run as a formula is given an apostrophe before it.",
  ];
  const cell = (value) => html("td", { title: value }, html("bdi", {}, value));
  return html(
    "section",
    { id: "rows", class: "card" },
    html(
      "div",
      { class: "bar" },
      html("h2", {}, `The chosen rows (${count(table.rows.length)})`),
      html("span", { class: "remark" }, remarks.filter(Boolean).join(" ")),
      copyButton("copy-rows", () => text("\t")),
      html("button", { id: "download", click: () => download(`${round.view.name}.csv`, text(",")) }, "Download CSV"),
    ),
    html(
      "div",
      { class: "sheet", tabindex: 0 },
      html(
        "table",
        {},
        html(
          "thead",
          {},
          html(
            "tr",
            {},
            columns.map((name) => html("th", { scope: "col" }, name)),
          ),
        ),
        html(
          "tbody",
          {},
          lines((value) => String(Number(value.toPrecision(6))))
            .slice(0, MOST_SHOWN)
            .map((row) => html("tr", {}, row.map(cell))),
        ),
      ),
    ),
  );
}

const isFormula = (cell) => FORMULA.test(cell) && !NUMBER.test(cell);

function delimited(rows, separator) {
  const inert = (cell) => (isFormula(cell) ? `'${cell}` : cell);
  const quoted = (cell) => (/["\t\r\n,;]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  return rows.map((row) => `${row.map(inert).map(quoted).join(separator)}\r\n`).join("");
}

/** The byte order mark tells Excel that the file is UTF-8. */
function download(name, text) {
  const href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  html("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
