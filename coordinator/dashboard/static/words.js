"use strict";
// Figures as words, and words as elements. Text reaches the page only through these.

const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const count = (number) => number.toLocaleString("en");
const short = (number) => String(Number(number.toPrecision(3)));
const counted = (counts) => Object.entries(counts).map(([what, n]) => `${what}: ${count(n)}`).join(", ");

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter(Boolean));
  return made;
}

function dotted(colourName, text) {
  const made = element("span", "dot", text);
  made.style.setProperty("--dot", `var(--${colourName})`);
  return made;
}

// Plotly reads tags and entities in its labels.
const plain = (text) => text.replace(/[&<>]/g, (c) => ({ "&": "&amp;", "<": "&lt;", ">": "&gt;" })[c]);

const SECONDS = [[1, "s"], [60, "min"], [3600, "h"], [86400, "days"]];
const BYTES = [[1, "B"], [1e3, "kB"], [1e6, "MB"], [1e9, "GB"], [1e12, "TB"]];
const JOULES = [[1, "J"], [1e3, "kJ"], [1e6, "MJ"], [1e9, "GJ"]];
const unitFor = (value, units) =>
  units.findLast(([size]) => value >= size * (units === SECONDS ? 3 : 1)) ?? units[0];

function amount(value, units) {
  const [size, name] = unitFor(value, units);
  return `${short(value / size)}\u00a0${name}`;
}

function score(view, name, value) {
  if (value === null) return "not finite";
  return view.shares.includes(name) ? `${(100 * value).toFixed(1)}%` : String(Number(value.toPrecision(4)));
}

const timeName = (view) => (view.summary.time_source === "modelled" ? "modelled time" : "time");
