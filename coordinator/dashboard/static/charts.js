"use strict";

const KIND_COLOURS = {
  training: "training", coding: "other", radio: "sending", idle: "idle",
  model: "receiving", update: "sending", resent: "paused", control: "idle",
};

function plot(id, traces, { xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: colour("line"), zeroline: false, automargin: true };
  // A finger on a chart must scroll the page.
  const fixedrange = matchMedia("(pointer: coarse)").matches;
  return Plotly.react(id, traces.map((trace) => ({ hoverinfo: "text", ...trace })), {
    margin: { l: 8, r: 12, t: 10, b: 8 },
    font: { family: "system-ui, sans-serif", color: colour("faint") },
    paper_bgcolor: colour("card"), plot_bgcolor: colour("card"),
    showlegend: false, hovermode: "closest", width: byId(id).clientWidth,
    xaxis: { ...axis, fixedrange, ...xaxis }, yaxis: { ...axis, fixedrange: true, ...yaxis },
    ...layout,
  }, { displayModeBar: false, showTips: false });
}

const titled = (text) => ({ text, standoff: 6, font: { size: 12 } });

function drawCurves(view, metric) {
  const points = view.points.filter((point) => metric in point.metrics);
  byId("unscored").hidden = points.length > 0;
  byId("curves").hidden = !points.length;
  if (!points.length) return [];
  return [
    ["by-time", "time_s", SECONDS, timeName(view)],
    ["by-bytes", "bytes", BYTES, "bytes, up and down"],
    ["by-energy", "energy_j", JOULES, `${view.energy_source} energy`],
  ].map(([id, key, units, title]) => {
    const [size, unit] = unitFor(points.at(-1)[key], units);
    return plot(id, [{
      x: points.map((p) => p[key] / size), y: points.map((p) => p.metrics[metric]),
      hovertext: points.map((p) => [
        `round ${p.round}`, `${metric} ${score(view, metric, p.metrics[metric])}`,
        `${title}: ${amount(p[key], units)}`,
      ].map(plain).join("<br>")),
      mode: points.length > 50 ? "lines" : "lines+markers",
      line: { color: colour("training") }, marker: { size: 4 },
    }], {
      height: 200, hovermode: "x", uirevision: metric + unit,
      xaxis: { title: titled(`${title} (${unit})`), rangemode: points[0].round < 10 ? "tozero" : "normal" },
      yaxis: { nticks: 6, tickformat: view.shares.includes(metric) ? "~%" : "" },
    });
  });
}

function drawKinds(id, kinds, units) {
  const names = Object.keys(kinds), values = Object.values(kinds), total = sum(values) || 1;
  return plot(id, [{
    type: "bar", orientation: "h", y: names, x: values, hoverinfo: "skip",
    text: values.map((v) => `${amount(v, units)} · ${(100 * v / total).toFixed(0)}%`),
    textposition: "outside", cliponaxis: false, textfont: { color: colour("ink") },
    marker: { color: names.map((name) => colour(KIND_COLOURS[name])) },
  }], {
    height: 115, margin: { l: 64, r: 105, t: 6, b: 0 },
    xaxis: { visible: false, fixedrange: true, range: [0, Math.max(...values) || 1] },
    yaxis: { autorange: "reversed", ticksuffix: " ", showgrid: false, visible: names.length > 0 },
  });
}

function drawTimeline(view, range, names) {
  const { start_s, end_s } = view[range], lanes = new Map(Object.entries(view[range].lanes));
  byId("timeline").hidden = byId("legend").hidden = !(lanes.size && names.length);
  if (byId("timeline").hidden) return null;
  const [size, unit] = unitFor(end_s, SECONDS);
  // One broken line for each activity draws far faster than a bar for each span.
  const traces = view.activities.map((activity) => ({
    mode: "lines", x: [], y: [], hovertext: [], line: { color: colour(activity), width: 15, simplify: false },
  }));
  names.forEach((name, row) => {
    const lane = lanes.get(name) ?? "", cell_s = (end_s - start_s) / lane.length;
    for (const { 0: run, 1: code, index } of lane.matchAll(/(.)\1*/g)) {
      const from_s = start_s + index * cell_s, for_s = run.length * cell_s;
      const text = plain(`${name}: ${view.activities[code]}, about ${amount(for_s, SECONDS)}`);
      for (const part of run.length > 4 ? [0, 0.1, 0.5, 0.9, 1, null] : [0, 1, null]) {
        traces[code].x.push(part === null ? null : (from_s + part * for_s) / size);
        traces[code].y.push(row);
        traces[code].hovertext.push(text);
      }
    }
  });
  byId("legend").replaceChildren(...view.activities.map((activity) => dotted(activity, activity)));
  const labels = names.map((name) => plain(name.length > 18 ? `${name.slice(0, 8)}…${name.slice(-9)} ` : `${name} `));
  return plot("timeline", traces, {
    height: 55 + 21 * names.length, hoverdistance: 100, uirevision: range + unit,
    xaxis: { title: titled(`${timeName(view)} (${unit})`), range: [start_s / size, end_s / size] },
    yaxis: { range: [names.length - 0.5, -0.5], tickvals: [...names.keys()], ticktext: labels, showgrid: false },
  });
}
