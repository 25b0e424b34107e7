// Draws what charts.py computed. Each figure of the page is one chart, in the same order.
"use strict";

const { runs, charts, colours } = JSON.parse(document.getElementById("plots").textContent);
const figures = [...document.querySelectorAll("figure")];
const plots = figures.map((figure) => figure.querySelector(".plot"));
const hidden = new Set();
let steps = null; // The range that every chart is zoomed to.

// Plotly reads tags in a name, such as links.
const asText = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const theme = (name) => getComputedStyle(document.body).getPropertyValue(name);

// A data source has a marker of its own. It has a colour too, unless colours tell runs apart.
const sources = [...new Set(charts.flatMap(({ lines }) => lines.flatMap((line) => line.source ?? [])))];
const symbols = ["square", "diamond", "cross", "x", "star", "hexagram", "bowtie", "hourglass"];

function curve({ run, kind, source, x, y }) {
  const { name } = runs[run];
  const number = sources.indexOf(source), ofSource = number >= 0;
  const colour = ofSource && runs.length === 1 ? colours[1 + (number % (colours.length - 1))] : runs[run].colour;
  const whole = kind === "trend" ? "mean" : kind === "held-out" ? kind : "training";
  const what = ofSource ? `${whole}, ${asText(source)}` : whole;
  const dotted = kind === "held-out";
  return {
    x,
    y,
    visible: !hidden.has(run),
    name: runs.length > 1 ? `${asText(name)}, ${what}` : what,
    showlegend: ofSource,
    mode: dotted || x.length === 1 ? "lines+markers" : "lines",
    opacity: kind === "raw" ? 0.25 : 1,
    line: { color: colour, width: kind === "raw" ? 1 : 1.6, dash: dotted ? "dot" : "solid" },
    marker: {
      symbol: ofSource ? symbols[number % symbols.length] : "circle",
      size: x.length > 100 ? 3 : 8,
      line: { color: theme("--card"), width: 1 },
    },
    hovertemplate: "%{y:.5~g}",
  };
}

function checkpoints({ name, colour, checkpoints }, run) {
  return {
    x: checkpoints,
    y: checkpoints.map(() => (run % 3) * 0.035), // Runs often save at the same steps.
    yaxis: "y2",
    visible: !hidden.has(run),
    name: runs.length > 1 ? asText(name) : "",
    showlegend: false,
    mode: "markers",
    marker: { symbol: "triangle-up", size: 8, color: colour },
    cliponaxis: false,
    hovertemplate: "checkpoint",
  };
}

function restarts({ colour, restarts }) {
  const line = { color: colour, width: 1, dash: "4px,3px" };
  return restarts.map((x) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line }));
}

function draw(chart, index) {
  const shown = runs.filter((_, run) => !hidden.has(run));
  const lines = chart.lines.filter(({ run }) => !hidden.has(run));
  const log = figures[index].querySelector("input").checked;
  const axis = { gridcolor: theme("--rule"), zeroline: false, automargin: true, ticklabelstandoff: 4 };
  const layout = {
    margin: { l: 52, r: 16, t: 10, b: 28 },
    paper_bgcolor: theme("--card"),
    plot_bgcolor: theme("--card"),
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: theme("--quiet") },
    showlegend: lines.some((line) => "source" in line),
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hovermode: "x unified",
    hoverlabel: { namelength: -1, font: { color: theme("--ink") } },
    xaxis: {
      ...axis,
      range: [...(steps ?? everyStep)],
      tickformat: ",d",
      // Steps are whole numbers.
      dtick: span(steps ?? everyStep) < 8 ? 1 : undefined,
      unifiedhovertitle: { text: "step %{x:,d}" },
    },
    yaxis: {
      ...axis,
      type: log ? "log" : "linear",
      rangemode: chart.from_zero ? "tozero" : "normal",
      exponentformat: chart.field === "lr" ? "e" : "SI",
      fixedrange: true,
      ...(steps && visibleRange(lines, log)),
    },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    shapes: shown.flatMap(restarts),
  };
  const traces = [...chart.lines.map(curve), ...runs.map(checkpoints)];
  const config = { responsive: true, displayModeBar: false, showTips: false, doubleClick: false };
  return Plotly.react(plots[index], traces, layout, config);
}

// Plotly would fit the axis to the whole run, whose first losses flatten all the others.
function visibleRange(lines, log) {
  const inView = ({ x, y }) => y.filter((_, at) => x[at] >= steps[0] && x[at] <= steps[1]);
  const values = lines.flatMap(inView).map((y) => (log ? Math.log10(y) : y));
  const range = bounds(values.filter(Number.isFinite));
  return span(range) > 0 ? { range: padded(range, 0.06) } : {};
}

const bounds = (values) =>
  values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);
const span = ([low, high]) => high - low;
const padded = (range, share) => {
  const margin = span(range) * share || 1;
  return [range[0] - margin, range[1] + margin];
};
const everyStep = padded(
  bounds([
    ...charts.flatMap(({ lines }) => lines.flatMap(({ x }) => [x[0], x.at(-1)])),
    ...runs.flatMap((run) => [...run.checkpoints, ...run.restarts]),
  ]),
  0.015,
);

const drawAll = () => Promise.all(charts.map(draw));

function zoom(range) {
  steps = range;
  drawAll();
}

drawAll().then(() => {
  plots.forEach((plot, index) => {
    plot.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) zoom(plot.layout.xaxis.range);
    });
    plot.on("plotly_doubleclick", () => zoom(null));
    figures[index].querySelector("input").onchange = () => draw(charts[index], index);
  });
  for (const box of document.querySelectorAll("[data-run]")) {
    box.onchange = () => {
      hidden[box.checked ? "delete" : "add"](Number(box.dataset.run));
      drawAll();
    };
  }
  matchMedia("(prefers-color-scheme: dark)").onchange = drawAll;
});
