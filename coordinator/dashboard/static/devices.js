"use strict";
// The table and the timeline show the same page of devices, by default the worst first.

const PAGE_ROWS = 20;
const listing = { page: 0, column: null, descending: true };

const doing = (d) => (d.state === "online" && d.activity) || d.state.split(": ")[0];
const unwell = (d) => !["online", "done", "unknown", "revoked"].includes(d.state);
const noted = (text, note) => [text, element("small", "", note)];

function stateCell(view, d) {
  const own = [doing(d), d.activity].find((a) => view.activities.includes(a) && a !== "waiting");
  return [dotted(own ?? (unwell(d) ? "paused" : "idle"), doing(d))];
}

const firstOf = (metrics) => Object.entries(metrics)[0];

function scoreCell(view, d) {
  const [fleets, own] = [d.held_out, d.personal].map(firstOf).map((pair) => pair && score(view, ...pair));
  const notes = [d.name === view.summary.worst_device && "worst", own && `personal ${own}`,
    d.name === view.summary.worst_personal && "worst personal"];
  return noted(fleets ?? "–", notes.filter(Boolean).join(", "));
}

const suspicion = (d) => d.suspect && `Suspect: ${d.suspect}`;

const remarks = (d) => [
  d.state.split(": ").slice(1).join(": "),
  d.counted_samples < d.samples / 2 && `its ${count(d.samples)} samples count as ${count(d.counted_samples)}`,
  d.slowed && `slowed, as ${d.slowed}`,
  counted(d.skipped) && `skipped ${counted(d.skipped)}`,
].filter(Boolean).join("; ");

// A title, the value to sort by, and the cell if that is not the value itself.
const COLUMNS = [
  ["Device", (d) => d.name, (d) => noted(d.name, [d.board, d.emulated && "emulated"].filter(Boolean).join(", "))],
  ["State", doing, (d, view) => stateCell(view, d)],
  ["Waited for", (d) => d.delay_s, (d) => [amount(d.delay_s, SECONDS)]],
  ["Steps/s", (d) => d.steps_per_s, (d) => noted(d.steps_per_s ? short(d.steps_per_s) : "–", d.precision)],
  ["Held-out score", (d) => firstOf(d.held_out)?.[1], (d, view) => scoreCell(view, d)],
  ["Epsilon", (d) => d.epsilon, (d) => noted(d.epsilon?.toFixed(3) ?? "–",
    d.epsilon_total > d.epsilon ? `${d.epsilon_total.toFixed(3)} with earlier jobs` : "")],
  ["Staleness", (d) => d.staleness],
  ["°C", (d) => d.temperature_c],
  ["Updates", (d) => d.updates_applied,
    (d) => noted(count(d.updates_applied), [d.updates_refused && `${count(d.updates_refused)} refused`,
      d.updates_left_out && `${count(d.updates_left_out)} left out`].filter(Boolean).join(", "))],
  ["Bytes", (d) => d.bytes_up + d.bytes_down,
    (d) => noted(amount(d.bytes_up + d.bytes_down, BYTES), `${amount(d.bytes_up, BYTES)} up`)],
  ["Energy", (d) => d.energy_j, (d) => noted(amount(d.energy_j, JOULES), d.energy_source)],
  ["Last error and remarks", (d) => suspicion(d) + d.last_error + remarks(d),
    (d) => [d.suspect && element("p", "error", suspicion(d)), element("p", "error", d.last_error), remarks(d)]],
];

const collator = new Intl.Collator("en", { numeric: true });
const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : (a ?? -1e9) - (b ?? -1e9));

function listed(view) {
  const ranks = new Map(view.holders.map((name, index) => [name, view.holders.length - index]));
  const wanted = byId("filter").value.trim().toLowerCase();
  const key = listing.column?.[1] ?? ((d) => 1e6 * Boolean(d.suspect) + 4 * d.rank + 2 * unwell(d) + Boolean(d.last_error));
  const sign = listing.descending ? -1 : 1;
  return Object.entries(view.summary.devices)
    .map(([name, device]) => ({ ...device, name, rank: ranks.get(name) ?? 0 }))
    .filter((d) => [d.name, d.board, d.state, d.activity, d.last_error, suspicion(d), remarks(d)].join("\n").toLowerCase().includes(wanted))
    .sort((a, b) => sign * compare(key(a), key(b)) || b.delay_s - a.delay_s || compare(a.name, b.name));
}

function drawDevices(view) {
  const all = listed(view), lastPage = Math.max(Math.ceil(all.length / PAGE_ROWS) - 1, 0);
  listing.page = Math.min(listing.page, lastPage);
  const first = listing.page * PAGE_ROWS, shown = all.slice(first, first + PAGE_ROWS);
  byId("shown").textContent = all.length ? `${first + 1}–${first + shown.length} of ${count(all.length)}` : "none";
  byId("previous").disabled = listing.page === 0;
  byId("next").disabled = listing.page === lastPage;
  const columns = COLUMNS.filter(([title]) => title !== "Epsilon" || view.summary.privacy);
  COLUMNS.forEach((column, index) => { byId("titles").children[index].hidden = !columns.includes(column); });
  byId("devices").replaceChildren(...shown.map((d) => element("tr", d.rank ? "held" : "",
    ...columns.map(([, value, cell]) => element("td", "", ...(cell?.(d, view) ?? [String(value(d) ?? "–")]))))));
  return drawTimeline(view, byId("window").value, shown.map((d) => d.name));
}

function wireDevices(redraw) {
  const turnTo = (page) => { listing.page = page; redraw(); };
  byId("previous").onclick = () => turnTo(listing.page - 1);
  byId("next").onclick = () => turnTo(listing.page + 1);
  byId("filter").oninput = () => turnTo(0);
  byId("window").onchange = redraw;
  for (const column of COLUMNS) {
    const title = element("th", "", element("button", "", column[0]));
    byId("titles").append(title);
    title.onclick = () => {
      listing.descending = listing.column === column ? !listing.descending : column !== COLUMNS[0];
      listing.column = column;
      for (const other of byId("titles").children) other.removeAttribute("aria-sort");
      title.setAttribute("aria-sort", listing.descending ? "descending" : "ascending");
      turnTo(0);
    };
  }
}
