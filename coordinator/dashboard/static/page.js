"use strict";

const POLL_MS = 2000, PATIENCE_MS = 60000, NAMED_HOLDERS = 4;
const STATE_COLOURS = { training: "training", finished: "sending", stalled: "failing", waiting: "paused" };
let current = null;

function drawHolders({ holders, summary }) {
  const [first, ...others] = holders, more = holders.length - NAMED_HOLDERS;
  const holds = ["finished", "stopped"].includes(summary.state) ? "held" : "holds";
  const why = (name) => summary.held_back_by[name];
  byId("holders").className = first ? "held" : "";
  byId("holders").replaceChildren(element("div", "",
    element("h2", "", `${first ?? "No device"} ${holds} the job back`),
    first && element("p", "", why(first)),
    ...others.slice(0, NAMED_HOLDERS - 1).map((name) => element("p", "", "Also ", element("b", "", name), `: ${why(name)}`)),
    more > 0 && element("small", "", `and ${count(more)} more, at the top of the table`)));
}

function drawHeadline(view) {
  const { summary } = view, devices = Object.values(summary.devices);
  const total = (key) => sum(devices.map((device) => device[key]));
  const [best, ...rest] = Object.entries(summary.metrics).map(([name, value]) => [name, score(view, name, value)]);
  const troubled = devices.filter(unwell).length;
  document.title = `${summary.state}, round ${summary.rounds} · ${view.job} · Fedling`;
  byId("job").textContent = view.job;
  byId("state").textContent = summary.state;
  byId("state").style.setProperty("--dot", `var(--${STATE_COLOURS[summary.state] ?? "offline"})`);
  byId("reason").textContent = summary.reason;
  byId("tiles").replaceChildren(...[
    ["round", count(summary.rounds), view.last_round === "endless" ? "endless" : `of ${count(view.last_round)}`],
    [...(best ?? ["score", "–"]), rest.map((pair) => pair.join("\u00a0")).join(", ")],
    [timeName(view), amount(summary.time_s, SECONDS), summary.rounds && `${amount(summary.time_s / summary.rounds, SECONDS)} a round`],
    [`${view.energy_source} energy`, amount(total("energy_j"), JOULES), `${amount(total("energy_above_idle_j"), JOULES)} above idle`],
    ["bytes", amount(total("bytes_up") + total("bytes_down"), BYTES),
      `${amount(total("bytes_up"), BYTES)} up, ${amount(total("bytes_down"), BYTES)} down`],
    ["devices", count(devices.length), troubled && `${count(troubled)} away or in trouble`],
  ].map(([title, figure, note]) =>
    element("div", "", element("small", "", title), element("b", "", figure), element("small", "", note))));
}

function chosenMetric(view) {
  const menu = byId("metric"), chosen = menu.value;
  const names = [...new Set(view.points.flatMap((point) => Object.keys(point.metrics)))];
  // Rebuilding the menu would close it under the pointer.
  if (String(names) !== String([...menu.options].map((option) => option.value))) {
    menu.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }
  menu.hidden = !names.length;
  return menu.value;
}

async function draw(view = current) {
  if (!(current = view)) return;
  drawHolders(view);
  drawHeadline(view);
  const skipped = counted(view.summary.test_skipped);
  byId("scores").replaceChildren(
    `Scores on ${view.summary.metrics_source === "test" ? "the test set" : "the devices' held-out data"}`,
    element("small", "", skipped && `skipped of the test set: ${skipped}`));
  byId("energy-title").textContent = `Energy by kind, ${view.energy_source}`;
  await Promise.all([
    ...drawCurves(view, chosenMetric(view)),
    drawKinds("energy", view.energy_by_kind_j, JOULES),
    drawKinds("bytes", view.bytes_by_kind, BYTES),
    drawDevices(view),
  ]);
  document.body.dataset.round = view.summary.rounds;
}

async function follow(drawn) {
  let trouble = "";
  if (!document.hidden || !current) {
    const answer = await fetch("view.json", { signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => null);
    const text = await answer?.text().catch(() => null);
    if (!(answer?.ok && text)) trouble = text || "the coordinator does not answer";
    else if (text !== drawn) await draw(JSON.parse((drawn = text))).catch(reportError);
    byId("link").textContent = trouble ? `Out of date: ${trouble}` : "Live";
    byId("link").className = trouble && "lost";
  }
  setTimeout(follow, POLL_MS, drawn);
}

wireDevices(() => current && drawDevices(current));
byId("metric").onchange = onresize = matchMedia("(prefers-color-scheme: dark)").onchange = () => draw();
if (byId("view")) {
  byId("link").textContent = "Report";
  draw(JSON.parse(byId("view").textContent));
} else {
  follow();
}
