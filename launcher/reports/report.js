// Draws the charts that curves.py and effects.py describe. A chart is drawn only once it is in view.
const { runs, best, charts, effects, reload } = JSON.parse(document.getElementById("data").textContent);
const boxes = [...document.querySelectorAll("td input")];
// Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888888"];
const DASHES = ["solid", "dash", "dot"];
const FEW = 10; // up to so many runs, hovering gives the values of all, and each has its band

// What the reader had chosen when a page that updates itself was last loaded again.
const kept = history.state ?? {};

function element(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// Plotly reads its labels as markup, and a run's label is the user's text.
const asText = (text) => text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);
const isShown = (run) => boxes[run].checked;

for (const [number, run] of runs.entries()) {
  const place = runs.length > FEW ? run.rank : number; // of many runs, the best are told apart
  const lap = runs.length <= DASHES.length ? place : Math.floor(place / COLOURS.length);
  Object.assign(run, { colour: COLOURS[place % COLOURS.length], dash: DASHES[lap % DASHES.length] });
  boxes[number].checked = !kept.hidden?.includes(run.label);
}

function lineOf({ run, x, y, spread }, isCrowded) {
  const { colour, dash, label } = runs[run];
  const value = `<b>%{y:.6~g}</b>${spread ? " ± %{customdata:.2~g}" : ""}`;
  return {
    x,
    y,
    customdata: spread,
    mode: x.length <= 12 ? "lines+markers" : "lines",
    line: { color: colour, dash, width: run === best ? 2.6 : 1.4 },
    marker: { color: colour, size: 5 },
    // A band through one point would have no width.
    error_y: { array: spread, visible: Boolean(spread) && x.length === 1, color: colour, thickness: 1 },
    opacity: isCrowded && run !== best ? 0.4 : 1,
    hovertemplate: `${isCrowded ? "step %{x}: " : ""}${value} ${asText(label)}<extra></extra>`,
  };
}

function bandOf({ run, x, y, spread }, floor) {
  const edge = (sign) => y.map((mean, point) => Math.max(floor, mean + sign * spread[point]));
  return {
    x: [...x, ...[...x].reverse()],
    y: [...edge(1), ...edge(-1).reverse()],
    mode: "none",
    fill: "toself",
    fillcolor: `${runs[run].colour}30`,
    hoverinfo: "skip",
  };
}

function curveFigure({ lines, crosses, log }) {
  const shown = lines.filter(({ run }) => isShown(run));
  const isCrowded = shown.length > FEW;
  shown.sort((a, b) => isCrowded && (a.run === best) - (b.run === best)); // the best goes on top
  // On a logarithmic axis, a band that would reach below zero ends below the lowest mean.
  const floor = log ? Math.min(...shown.map(({ y }) => Math.min(...y))) / 2 : -Infinity;
  const banded = shown.filter(({ run, spread }) => spread && (!isCrowded || runs[run].rank === 0));
  const skips = crosses.filter(({ run }) => isShown(run)).map(({ run, x, y }) => ({
    x, y, mode: "markers", marker: { color: runs[run].colour, symbol: "x", size: 8 }, hoverinfo: "skip",
  }));
  return {
    traces: [...banded.map((line) => bandOf(line, floor)), ...shown.map((line) => lineOf(line, isCrowded)), ...skips],
    x: { title: { text: "step", standoff: 4 }, rangemode: "tozero", zeroline: false },
    y: { type: log ? "log" : "linear" },
    hovermode: isCrowded ? "closest" : "x unified",
  };
}

function effectFigure({ x, points, logX, logY }) {
  const isText = typeof x[0] === "string";
  const each = (get) => points.map(get);
  const trace = {
    x: isText ? x.map(asText) : x,
    y: each(({ y }) => y),
    error_y: { array: each(({ spread }) => spread), color: "#8888", thickness: 1, width: 0 },
    text: each(({ label, note }) => asText(note ? `${label} (${note})` : label)),
    mode: "markers",
    marker: {
      symbol: each(({ best, note }) => (best ? "star" : note ? "circle-open" : "circle")),
      color: each(({ best, note }) => (best ? COLOURS[4] : note ? COLOURS[6] : COLOURS[0])),
      size: each(({ best }) => (best ? 14 : 7)),
    },
    hovertemplate: "<b>%{y:.6~g}</b> %{text}<extra></extra>",
  };
  return {
    traces: [trace],
    x: { type: isText ? "category" : logX ? "log" : "linear", zeroline: false },
    y: { type: logY ? "log" : "linear" },
    hovermode: "closest",
  };
}

function draw(plot) {
  const { traces, x, y, hovermode } = plot.figure();
  const axis = { gridcolor: "#8883", zerolinecolor: "#8888", automargin: true, exponentformat: "e" };
  const isDark = matchMedia("(prefers-color-scheme: dark)").matches;
  const color = getComputedStyle(document.body).color;
  const zoom = zoomOf(plot);
  Plotly.react(plot, traces, {
    xaxis: { ...axis, exponentformat: x.title ? "B" : "e", ...x, ...zoom.xaxis },
    yaxis: { ...axis, ...y, ...zoom.yaxis },
    margin: { l: 50, r: 10, t: 10, b: 36 },
    font: { color, size: 11 },
    hovermode,
    hoverlabel: { bgcolor: isDark ? "#222" : "#fff", font: { color } },
    paper_bgcolor: "#0000",
    plot_bgcolor: "#0000",
    showlegend: false,
  }, { displayModeBar: false, responsive: true, doubleClick: "autosize" });
  plot.isStale = false;
}

// The ranges of the axes that the reader has dragged, also before the page was loaded again.
function zoomOf(plot) {
  if (!plot.layout) return kept.zooms?.[plot.key] ?? {};
  const dragged = ["xaxis", "yaxis"].filter((name) => plot.layout[name].range && !plot.layout[name].autorange);
  return Object.fromEntries(dragged.map((name) => [name, { range: [...plot.layout[name].range] }]));
}

const watcher = new IntersectionObserver((changes) => {
  for (const { target, isIntersecting } of changes) {
    target.isInView = isIntersecting;
    if (isIntersecting && target.isStale) draw(target);
  }
}, { rootMargin: "200px" });

const plots = [];
const grids = new Map();

function addPlot(section, name, notes, figure) {
  if (!grids.has(section)) {
    const main = document.getElementById("charts");
    element(main, "h2", { textContent: section });
    grids.set(section, element(main, "div", { className: "grid" }));
  }
  const frame = element(grids.get(section), "figure");
  const caption = element(frame, "figcaption", { textContent: `${name} ` });
  element(caption, "small", { textContent: notes.filter(Boolean).join("; ") });
  plots.push(element(frame, "div", { className: "plot", key: `${section}/${name}`, figure, isStale: true }));
  watcher.observe(plots.at(-1));
}

for (const chart of effects) {
  const hollow = chart.points.some(({ note }) => note) && "hollow points have not completed";
  addPlot(`${chart.metric} against each setting`, chart.name, [hollow], () => effectFigure(chart));
}
for (const chart of charts) {
  addPlot(chart.section, chart.name, [chart.note, chart.log && "log scale"], () => curveFigure(chart));
}

function refresh() {
  for (const plot of plots) plot.isInView ? draw(plot) : (plot.isStale = true);
  for (const figure of document.querySelectorAll("[data-run]")) figure.hidden = !isShown(figure.dataset.run);
}
refresh();

for (const [run, box] of boxes.entries()) {
  box.addEventListener("change", refresh);
  const style = { solid: "solid", dash: "dashed", dot: "dotted" }[runs[run].dash];
  element(box.parentElement, "span").style.cssText =
    `display: inline-block; width: 26px; vertical-align: middle; border-top: 3px ${style} ${runs[run].colour}`;
}

const table = document.querySelector(".table");
if (runs.length > 1) {
  const bar = document.createElement("div");
  table.before(bar);
  const choices = [["Show all", Infinity], ...(runs.length > FEW ? [[`The best ${FEW}`, FEW]] : []), ["None", 0]];
  for (const [textContent, count] of choices) {
    element(bar, "button", { textContent }).addEventListener("click", () => {
      boxes.forEach((box, run) => { box.checked = runs[run].rank < count; });
      refresh();
    });
  }
}

const firstRow = boxes[runs.findIndex(({ rank }) => rank === 0)].closest("tr");
table.scrollTop = kept.tableTop ?? firstRow.offsetTop - 4 * firstRow.offsetHeight;
const details = document.querySelector("details");
if (details) details.open = Boolean(kept.isOpen);
if (kept.top) scrollTo(0, kept.top);

for (const slider of document.querySelectorAll("figure input")) {
  slider.addEventListener("input", () => {
    const frames = [...slider.parentElement.querySelectorAll("[data-step]")];
    frames.forEach((frame, number) => { frame.hidden = number !== slider.valueAsNumber; });
    slider.parentElement.querySelector("output").value = frames[slider.valueAsNumber].dataset.step;
  });
}

// A file cannot tell that it has changed, so the page loads itself again whenever it is left alone.
if (reload) {
  let timer;
  const wait = () => {
    clearTimeout(timer);
    timer = setTimeout(() => {
      history.replaceState({
        hidden: runs.filter((_, run) => !isShown(run)).map(({ label }) => label),
        zooms: Object.fromEntries(plots.map((plot) => [plot.key, zoomOf(plot)])),
        top: scrollY,
        tableTop: table.scrollTop,
        isOpen: details?.open,
      }, "");
      document.hidden ? wait() : location.reload();
    }, 1000 * reload);
  };
  for (const kind of ["pointermove", "wheel", "keydown"]) addEventListener(kind, wait, { passive: true });
  wait();
}
