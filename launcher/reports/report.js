// Draws the charts that curves.py describes. A chart is drawn only once it is in view.
const { runs, best, charts } = JSON.parse(document.getElementById("data").textContent);
const boxes = [...document.querySelectorAll("td input")];
// Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888888"];
const DASHES = ["solid", "dash", "dot"];
const FEW = 10; // up to so many runs, hovering gives the values of all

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
}

function traceOf({ run, x, y }, isCrowded) {
  const { colour, dash, label } = runs[run];
  return {
    x,
    y,
    mode: x.length <= 12 ? "lines+markers" : "lines",
    line: { color: colour, dash, width: run === best ? 2.6 : 1.4 },
    marker: { color: colour, size: 5 },
    opacity: isCrowded && run !== best ? 0.4 : 1,
    hovertemplate: `${isCrowded ? "step %{x}: " : ""}<b>%{y:.6~g}</b> ${asText(label)}<extra></extra>`,
  };
}

function draw(plot) {
  const { lines, crosses, log } = plot.chart;
  const shown = lines.filter(({ run }) => isShown(run));
  const isCrowded = shown.length > FEW;
  shown.sort((a, b) => isCrowded && (a.run === best) - (b.run === best)); // the best goes on top
  const skips = crosses.filter(({ run }) => isShown(run)).map(({ run, x, y }) => ({
    x, y, mode: "markers", marker: { color: runs[run].colour, symbol: "x", size: 8 }, hoverinfo: "skip",
  }));
  const axis = { gridcolor: "#8883", zerolinecolor: "#8888", automargin: true };
  const isDark = matchMedia("(prefers-color-scheme: dark)").matches;
  const color = getComputedStyle(document.body).color;
  Plotly.react(plot, [...shown.map((line) => traceOf(line, isCrowded)), ...skips], {
    xaxis: { ...axis, title: { text: "step", standoff: 4 }, rangemode: "tozero", zeroline: false },
    yaxis: { ...axis, type: log ? "log" : "linear", exponentformat: "e" },
    margin: { l: 50, r: 10, t: 10, b: 36 },
    font: { color, size: 11 },
    hovermode: isCrowded ? "closest" : "x unified",
    hoverlabel: { bgcolor: isDark ? "#222" : "#fff", font: { color } },
    paper_bgcolor: "#0000",
    plot_bgcolor: "#0000",
    showlegend: false,
    uirevision: "kept",
  }, { displayModeBar: false, responsive: true });
  plot.isStale = false;
}

const watcher = new IntersectionObserver((changes) => {
  for (const { target, isIntersecting } of changes) {
    target.isInView = isIntersecting;
    if (isIntersecting && target.isStale) draw(target);
  }
}, { rootMargin: "200px" });

const plots = [];
let grid;
for (const [number, chart] of charts.entries()) {
  if (chart.section !== charts[number - 1]?.section) {
    const main = document.getElementById("charts");
    element(main, "h2", { textContent: chart.section });
    grid = element(main, "div", { className: "grid" });
  }
  const figure = element(grid, "figure");
  const caption = element(figure, "figcaption", { textContent: `${chart.name} ` });
  element(caption, "small", { textContent: [chart.note, chart.log && "log scale"].filter(Boolean).join("; ") });
  plots.push(element(figure, "div", { className: "plot", chart, isStale: true }));
  watcher.observe(plots.at(-1));
}

function refresh() {
  for (const plot of plots) plot.isInView ? draw(plot) : (plot.isStale = true);
  for (const figure of document.querySelectorAll("[data-run]")) figure.hidden = !isShown(figure.dataset.run);
}

for (const [run, box] of boxes.entries()) {
  box.addEventListener("change", refresh);
  const style = { solid: "solid", dash: "dashed", dot: "dotted" }[runs[run].dash];
  element(box.parentElement, "span").style.cssText =
    `display: inline-block; width: 26px; vertical-align: middle; border-top: 3px ${style} ${runs[run].colour}`;
}

if (runs.length > 1) {
  const bar = document.createElement("div");
  document.querySelector(".table").before(bar);
  const choices = [["Show all", Infinity], ...(runs.length > FEW ? [[`The best ${FEW}`, FEW]] : []), ["None", 0]];
  for (const [textContent, count] of choices) {
    element(bar, "button", { textContent }).addEventListener("click", () => {
      boxes.forEach((box, run) => { box.checked = runs[run].rank < count; });
      refresh();
    });
  }
}

const bestRow = document.querySelector(".best");
if (bestRow) document.querySelector(".table").scrollTop = bestRow.offsetTop - 4 * bestRow.offsetHeight;

for (const slider of document.querySelectorAll("figure input")) {
  slider.addEventListener("input", () => {
    const frames = [...slider.parentElement.querySelectorAll("[data-step]")];
    frames.forEach((frame, number) => { frame.hidden = number !== slider.valueAsNumber; });
    slider.parentElement.querySelector("output").value = frames[slider.valueAsNumber].dataset.step;
  });
}
