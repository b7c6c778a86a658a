// Shows the data of page.py. Users' texts reach the page only as text nodes, or through `asText`.
"use strict";

const SECONDS_BETWEEN_POLLS = 2;
const SECONDS_UNTIL_STALE = 8;
const COLOURS = {
  light: ["#1f5fa8", "#d9730d", "#2a8a4a", "#d6455d", "#7a4fc0", "#12878c", "#8f7a10", "#777777"],
  dark: ["#6cb0ff", "#ffa24d", "#5ecb82", "#ff7d92", "#b596f0", "#46d0d6", "#d9c24a", "#aaaaaa"],
};
const dark = matchMedia("(prefers-color-scheme: dark)");
const isTouched = matchMedia("(pointer: coarse)").matches;
const axis = document.getElementById("axis");

const colourOf = (index) => COLOURS[dark.matches ? "dark" : "light"][index % COLOURS.light.length];
const dateOf = (seconds) => new Date(1000 * seconds).toLocaleString();
// Plotly reads some HTML in a name, and fills in what follows a percent sign.
const asText = (text) => text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

// The page is changed only where it differs, so that a selection and a zoom outlast each poll.

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function syncChildren(parent, items, keyOf, tag, fill) {
  const unused = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const children = items.map((item) => {
    const child = unused.get(keyOf(item)) ?? document.createElement(tag);
    unused.delete((child.dataset.key = keyOf(item)));
    return child;
  });
  unused.forEach((child) => child.remove());
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
    fill(child, items[index]);
  });
}

function parts(element, ...tags) {
  if (!element.children.length) element.append(...tags.map((tag) => document.createElement(tag)));
  return element.children;
}

function showFacts(list, facts) {
  syncChildren(list, Object.entries(facts), ([name]) => name, "div", (row, [name, text]) => {
    const [term, value] = parts(row, "dt", "dd");
    setText(term, name);
    setText(value, text);
  });
}

function showRuns(runs, isStale) {
  document.title = runs.length === 1 ? runs[0].name : `${runs.length} runs`;
  const keyOf = (run) => `${run.group} ${run.name}`;
  syncChildren(document.getElementById("runs"), runs, keyOf, "details", (card, run) => {
    if (!card.children.length) card.open = runs.length === 1;
    const [summary, list] = parts(card, "summary", "dl");
    const [name, state] = parts(summary, "b", "span");
    const isOutdated = isStale && run.since === null;
    const since = run.since === null ? "" : ` since ${dateOf(run.since)}`;
    setText(name, runs.length === 1 ? run.name : `${run.name}: ${run.group}`);
    setText(state, isOutdated ? "unknown: this page is stale" : `${run.state}${since}: ${run.reason}`);
    name.style.color = runs.length === 1 ? "" : colourOf(run.colour);
    state.className = `state ${isOutdated ? "unknown" : run.state}`;
    showFacts(list, { ...run.facts, ...(isStale ? {} : run.live_facts) });
  });
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
  const valuesOf = (name) => [...new Set(runs.map((run) => run.settings[name]).filter(Boolean))].join("  |  ");
  showFacts(document.getElementById("settings"), Object.fromEntries(names.map((name) => [name, valuesOf(name)])));
}

// Charts

function plotlyTraces(trace) {
  const order = [...trace.y.keys()].sort((a, b) => trace[axis.value][a] - trace[axis.value][b]);
  const [x, y, low, high] = [axis.value, "y", "low", "high"].map((key) => trace[key] && order.map((at) => trace[key][at]));
  const color = colourOf(trace.colour);
  const shared = { x, legendgroup: trace.role === "line" || trace.role === "seed" ? `${trace.colour}` : trace.role };
  const range = low ? " (%{customdata[0]:,.8~g} to %{customdata[1]:,.8~g})" : "";
  const main = {
    ...shared,
    y,
    name: asText(trace.name),
    uid: `${trace.role}${trace.colour}_${[...trace.name].map((character) => character.codePointAt(0)).join("_")}`,
    customdata: low?.map((value, at) => [value, high[at]]),
    hovertemplate: `%{y:,.8~g}${range}<br>at %{x:,.${axis.value === "time" ? 1 : 0}f}<br>${asText(trace.name)}<extra></extra>`,
    mode: trace.role === "score" || x.length < 3 ? "lines+markers" : "lines",
    line: { color, width: 2 },
    marker: { color, size: 5 },
  };
  if (trace.role === "seed") return [{ ...main, opacity: 0.45, line: { color, width: 1 }, showlegend: false }];
  if (trace.role === "steered") return [{ ...main, mode: "markers", marker: { color, size: 13, symbol: "diamond-open" } }];
  if (trace.role === "delivered") {
    const line = { width: 1, color: dark.matches ? "#fff" : "#000" };
    return [{ ...main, mode: "markers", marker: { color, size: 15, symbol: "star", line } }];
  }
  if (!low) return [main];
  const edge = { ...shared, mode: "lines", line: { width: 0 }, hoverinfo: "skip", showlegend: false };
  return [{ ...edge, y: low }, { ...edge, y: high, fill: "tonexty", fillcolor: `${color}2e` }, main];
}

function draw(plot) {
  const style = getComputedStyle(document.body);
  const lines = { gridcolor: dark.matches ? "#333840" : "#e3e5ea", zeroline: false, automargin: true, exponentformat: "SI" };
  const traces = plot.chart.traces.flatMap(plotlyTraces);
  const named = new Set();
  for (const trace of traces.filter((each) => each.showlegend !== false)) {
    trace.showlegend = !named.has(trace.name);
    named.add(trace.name);
  }
  const layout = {
    font: { family: style.fontFamily, size: 12, color: style.color },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    margin: { l: 10, r: 10, t: 24, b: 10 },
    xaxis: { ...lines, rangemode: "tozero" },
    yaxis: { ...lines, exponentformat: "power" },
    showlegend: named.size > 1,
    legend: { orientation: "h", y: -0.15, yanchor: "top" },
    hovermode: "closest",
    hoverdistance: -1,
    dragmode: isTouched ? false : "zoom", // A finger scrolls the page, until the zoom button is pressed.
    uirevision: axis.value,
  };
  const buttons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]];
  Plotly.react(plot, traces, layout, { responsive: true, displaylogo: false, modeBarButtons: buttons });
  plot.isOutdated = false;
}

// Only the charts in view are drawn, so that the page stays quick however many there are.
const inView = new Set();
const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) inView[isIntersecting ? "add" : "delete"](target);
  drawInView();
}, { rootMargin: "200px" });

function drawInView() {
  for (const plot of inView) if (plot.isOutdated && plot.isConnected) draw(plot);
}

function redraw() {
  for (const plot of document.querySelectorAll(".plot")) plot.isOutdated = true;
  drawInView();
}

function showCharts(charts) {
  const sections = [...new Set(charts.map((chart) => chart.section))];
  syncChildren(document.getElementById("charts"), sections, String, "div", (section, title) => {
    const [heading, grid] = parts(section, "h2", "section");
    setText(heading, title);
    const own = charts.filter((chart) => chart.section === title);
    syncChildren(grid, own, (chart) => chart.title, "figure", (figure, chart) => {
      const [caption, plot] = parts(figure, "figcaption", "div");
      setText(caption, chart.title);
      plot.classList.add("plot");
      plot.chart = chart;
      watcher.observe(plot);
    });
  });
  redraw();
}

// A file has its data. A live page asks for that, and says so as soon as what it shows may be out of date.

const notice = document.getElementById("notice");
let known = { runs: [], version: "" };
let heardAt = null;

function showStale(cause) {
  const last = heardAt ? ` What it shows is of ${dateOf(heardAt)}.` : "";
  setText(notice, `This page is stale, since ${cause}.${last}`);
  notice.className = "stale";
  showRuns(known.runs, true);
}

async function poll() {
  try {
    const signal = AbortSignal.timeout(1000 * (SECONDS_UNTIL_STALE - SECONDS_BETWEEN_POLLS));
    known = await (await fetch(`data.json?charts=${known.version}`, { signal })).json();
    heardAt = Date.now() / 1000 - known.age;
    if (known.charts) showCharts(known.charts);
    if (known.age > SECONDS_UNTIL_STALE) {
      showStale(`the monitor is still waiting for ${known.awaited}`);
    } else {
      setText(notice, "");
      notice.className = "";
      showRuns(known.runs, false);
    }
  } catch (error) {
    showStale(error.name === "TimeoutError" ? "the monitor does not answer" : "the monitor has stopped");
  }
  setTimeout(poll, 1000 * SECONDS_BETWEEN_POLLS);
}

axis.addEventListener("change", redraw);
dark.addEventListener("change", redraw);
const report = JSON.parse(document.getElementById("data").textContent);
if (report) {
  setText(notice, `This report was written on ${dateOf(report.written)}, and does not change.`);
  showRuns(report.runs, false);
  showCharts(report.charts);
} else {
  poll();
}
