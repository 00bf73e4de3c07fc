// How each column of an uploaded file was read, with a menu to change it.

import { html } from "./dom.js";
import { count } from "./format.js";

// For each role in the server's `reading`: its name here, and the upload options that list a column to give it that role.
const ITEM_ROLES = {
  number: ["Feature: number", "columns"],
  boolean: ["Feature: yes or no", "columns"],
  date: ["Feature: date", "columns"],
  category: ["Feature: category", "columns", "category_columns"],
  vector: ["Feature: vector", "columns"],
  text: ["Feature: text", "text_column"],
  id: ["Id", "id_column"],
  attribute: ["Label", "attribute_columns"],
  tag: ["Tags", "tag_columns"],
  target: ["Target", "target_columns"],
  quality: ["Quality", "quality_column"],
  score: ["Search score"],
  unused: ["Not used", "ignore_columns"],
};
const EDGE_ROLES = { source: ["From node"], target_node: ["To node"], weight: ["Weight"], unused: ["Not used"] };
const FOUND_ONLY = ["boolean", "date", "vector", "score"];
const ONE_COLUMN = ["text", "id", "quality", "source", "target_node", "weight"];

/** {table, options}: `options()` gives the upload options, as pairs, for the roles now on screen. */
export function columnTable({ kind, reading }) {
  const roles = kind === "graph" ? EDGE_ROLES : ITEM_ROLES;
  const menus = reading.map(({ name, role }) =>
    html(
      "select",
      { "aria-label": `Role of ${name}`, change: (event) => keepSingle(event.target) },
      Object.entries(roles)
        .filter(([value]) => value === role || !FOUND_ONLY.includes(value))
        .map(([value, [label]]) => html("option", { value, selected: value === role }, label)),
    ),
  );

  function keepSingle(changed) {
    if (!ONE_COLUMN.includes(changed.value)) return;
    for (const menu of menus) if (menu !== changed && menu.value === changed.value) menu.value = "unused";
  }

  function options() {
    const named = (role) => reading.filter((_, index) => menus[index].value === role).map(({ name }) => name);
    if (kind === "graph") return ["source", "target_node", "weight"].flatMap(named).map((name) => ["columns", name]);
    const pairs = reading.flatMap(({ name }, index) => roles[menus[index].value].slice(1).map((key) => [key, name]));
    return named("id").length ? pairs : [...pairs, ["id_column", ""]];
  }

  const row = ({ name, reason, n_gaps }, index) =>
    html(
      "tr",
      {},
      html("th", { scope: "row", title: name }, name),
      html("td", {}, menus[index]),
      html("td", { class: "remark" }, [reason, n_gaps && `${count(n_gaps)} empty`].filter(Boolean).join("; ")),
    );
  return { table: html("table", {}, html("tbody", {}, reading.map(row))), options };
}
