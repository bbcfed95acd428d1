// What all scripts of the report share: its data, the reader's choices, and small helpers.
// Users' text reaches the page only through `element`, as text nodes, and Plotly only through `plain`.
"use strict";

const $ = (selector) => document.querySelector(selector);
const report = JSON.parse($("#data").textContent);
const runs = report.runs;

// The reader's choices live in the address, so Back and a reload show what the controls say.
const state = {
  load() {
    state.choices = new URLSearchParams(location.hash.slice(1));
  },
  get: (name) => state.choices.get(name) ?? "",
  set(changes) {
    const { choices } = state;
    for (const [name, value] of Object.entries(changes)) {
      if (value === "" || value === false) choices.delete(name);
      else choices.set(name, value);
    }
    try {
      history.replaceState(null, "", `#${choices}`);
    } catch {
      // A sandboxed frame may not change its address. The page works without.
    }
  },
};

function choose(changes) {
  state.set(changes);
  render();
}

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child != null));
  return node;
}

// Fills a menu with [value, text] pairs. Returns the reader's choice if it is on offer, else `usual`.
function offer(id, options, usual) {
  const menu = $(`#${id}`);
  const chosen = options.some(([value]) => value === state.get(id)) ? state.get(id) : usual;
  menu.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  menu.value = chosen;
  menu.hidden = options.length < 2;
  return chosen;
}

const unique = (values) => [...new Set(values)];
const sum = (values) => values.reduce((a, b) => a + b, 0);
const lowest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const highest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const median = (values) => Float64Array.from(values).sort()[(values.length - 1) >> 1];
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const firstLine = (text) => String(text).trim().split("\n")[0];
const cut = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

function compare(a, b) {
  if (typeof a === "number" && typeof b === "number") return a - b;
  return String(a).localeCompare(String(b), "en", { numeric: true });
}

// A value as text, with a number cut to four digits or, in the thousands, to a whole one.
function short(value, digits = 4) {
  if (typeof value !== "number") return String(value ?? null);
  const size = Math.abs(value);
  if (size >= 1e3 && size < 1e6) return value.toFixed(0);
  const rounded = Number(value.toPrecision(digits));
  const far = size >= 1e6 || (size > 0 && size < 1e-4);
  return far ? rounded.toExponential() : String(rounded);
}

// A config value as text, with all its digits.
function spell(value) {
  if (typeof value !== "number") return String(value ?? null);
  const size = Math.abs(value);
  return size > 2 ** 53 || (size > 0 && size < 1e-4) ? value.toExponential() : String(value);
}

// Such as ["lr=0.1", "seed=1"]: a key is cut to its last part, unless another of the group ends alike.
function assignments(run, keys) {
  const ending = (key) => key.split(".").at(-1);
  const endings = [...run.group.keys, ...run.group.repeats].map(ending);
  const isClear = (key) => endings.filter((other) => other === ending(key)).length === 1;
  return keys.map((key) => `${isClear(key) ? ending(key) : key}=${spell(run.config[key])}`);
}

// "run 3", or "runs 3, 4, 5 and 7 more".
function nameRuns(some) {
  const names = some.map((run) => run.label);
  const more = names.length > 6 ? ` and ${names.length - 5} more` : "";
  return `${names.length > 1 ? "runs" : "run"} ${(more ? names.slice(0, 5) : names).join(", ")}${more}`;
}

const isSameNumber = (text, value) => [text, value].every((one) => String(one ?? "").trim()) && Number(text) === Number(value);
