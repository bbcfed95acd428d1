// Drawing with Plotly, and the charts of final results: by setting, by family of metrics, and of time.

const MOST_SWEPT = 12;
const MOST_CATEGORIES = 12; // A key with more values than this gets a numeric axis.
const CROWDED = 30; // More runs than this get smaller dots on wider charts.
const MOST_DOTTED = 10;
const TOOLTIP_WIDTH = 34; // In characters. Plotly hides a label that does not fit beside its point.
const RED = "#c8321f";
const PARTS = [ // by their names in result.json
  { part: "data", label: "data", color: "#e8a13a" },
  { part: "compute", label: "compute", color: "#3a6fd8" },
  { part: "wait", label: "waiting for ranks", color: "#c5cad3" },
  { part: "save", label: "saving", color: "#8a5cd0" },
  { part: "eval", label: "evaluation", color: "#2a9d6f" },
];

// Plotly reads tags and links in its labels.
const plain = (text) => String(text).replace(/[&<>]/g, (c) => ({ "&": "&amp;", "<": "&lt;", ">": "&gt;" })[c]);
// Plotly would label 0.02 and 0.05 as 2 and 5.
const scale = (log) => (log ? { type: "log", tickformat: ".3~g" } : { type: "linear" });
const titled = (text) => ({ title: { text: plain(cut(text, 40)), standoff: 6, font: { size: 11 } } });
const cutFront = (text, length) => (text.length > length ? `…${text.slice(1 - length)}` : text);
const tooltip = (...lines) => lines.map((text) => plain(cutFront(text, TOOLTIP_WIDTH))).join("<br>");
const aboutRun = (run) => [`run ${run.label}`, ...run.words.slice(0, 8)];

// An axis with one named place for each label, at 0, 1, 2 and so on.
const places = (labels, length = 18) => ({
  tickvals: labels.map((_, i) => i),
  ticktext: labels.map((label) => plain(cutFront(label, length))),
  range: [-0.6, labels.length - 0.4],
  showgrid: false,
});

// Fills a section with charts, each {title, note, traces, x, y, layout, height}. An empty one is hidden.
function draw(section, charts) {
  const grid = $(`${section} .grid`);
  for (const old of grid.querySelectorAll(".plot")) old.drawing.then(() => Plotly.purge(old));
  const plots = charts.map(({ height = 240 }) => element("div", { className: "plot", style: `height: ${height}px` }));
  grid.replaceChildren(...charts.map((chart, i) => element("div", { className: "card" },
    element("h3", {}, chart.title), plots[i], chart.note ? element("p", {}, chart.note) : null)));
  $(section).hidden = !charts.length;

  // With no mouse, a swipe must scroll.
  const touch = matchMedia("(pointer: coarse) and (not (any-pointer: fine)), (max-width: 700px)").matches;
  const axis = { gridcolor: "#eef0f4", zeroline: false, automargin: true, exponentformat: "e" };
  const plot = (chart, i) => Plotly.newPlot(plots[i], chart.traces, {
    margin: { l: 44, r: 14, t: 12, b: 28 },
    font: { size: 11, color: "#667085", family: "inherit" },
    hoverlabel: { align: "left", bgcolor: "white", font: { size: 11, color: "#1c2330" } },
    hovermode: "closest",
    dragmode: touch ? false : "zoom",
    showlegend: false,
    xaxis: { ...axis, ...chart.x },
    yaxis: { ...axis, ...chart.y },
    ...chart.layout,
  }, { responsive: true, displaylogo: false, showTips: false, modeBarButtons: [["toImage", "autoScale2d"]] });
  charts.forEach((chart, i) => {
    plots[i].drawing = plot(chart, i);
  });
}

// `entries` are {label, color}. The first few are named.
function drawLegend(section, entries) {
  const rest = entries.length - PALETTE.length;
  const named = entries.slice(0, PALETTE.length).map(({ label, color }) =>
    element("span", { title: label }, swatch(color), cut(label, 120)));
  $(`${section} .legend`).replaceChildren(...named, ...(rest > 0 ? [element("span", {}, `${rest} more`)] : []));
}

// Values up to this size never count as diverged, however small the others are.
function alwaysHealthy(name) {
  if (name === "train/lr") return 1;
  if (/loss|norm/.test(name)) return 10; // as of an untrained model
  return 100; // A score may rise from nothing to 100 percent.
}

// The range of the healthy series, where others would flatten them; else null. Each series is a list
// of numbers. One has diverged if it leaves the size at which the smallest series start or mostly lie.
function healthyRange(name, series) {
  const usual = series.map((values) => Math.max(Math.abs(values[0]), median(values.map(Math.abs))));
  const smallest = lowest(usual.filter((size) => size > 0));
  const typical = median(usual.filter((size) => size > 0 && size <= 1000 * smallest));
  if (typical === undefined) return null;
  const limit = Math.max(20 * typical, alwaysHealthy(name));
  const within = (value) => Math.abs(value) <= limit;
  const healthy = series.filter((values) => values.every(within));

  const all = series.flat();
  const ordinary = all.filter((value) => Math.abs(value) <= typical);
  const kept = healthy.length ? [...healthy.flat(), ...ordinary] : all.filter(within);
  const low = lowest(kept);
  const high = highest(kept);
  if (highest(all.map(Math.abs)) <= 5 * Math.max(-low, high)) return null;
  const margin = 0.1 * (high - low || Math.abs(high) || 1);
  return { low, high, bottom: low - margin, top: high + margin, within };
}

const clamp = (value, range) => (range ? Math.min(Math.max(value, range.bottom), range.top) : value);

// Where each setting stands along a key's axis, and how wide its repeats may spread there.
function placeSettings(settings, key) {
  const valueOf = (setting) => setting.runs[0].config[key] ?? null;
  const values = unique(settings.map(valueOf)).sort(compare);
  if (values.length > MOST_CATEGORIES && values.every((value) => typeof value === "number")) {
    const log = values[0] > 0 && median(values) < values.at(-1) / 5;
    const span = log ? Math.log(values.at(-1) / values[0]) : values.at(-1) - values[0];
    const shifted = (value, shift) => (log ? value * Math.exp(shift) : value + shift);
    return {
      axis: scale(log),
      at: (setting, offset) => shifted(valueOf(setting), offset * span / 50),
    };
  }
  const sharing = groupBy([...settings].sort((a, b) => compare(a.label, b.label)), valueOf);
  function at(setting, offset) {
    const neighbours = sharing.get(valueOf(setting));
    const slot = (neighbours.indexOf(setting) + 0.5 + 0.6 * offset) / neighbours.length;
    return values.indexOf(valueOf(setting)) + 0.7 * (slot - 0.5);
  }
  return { axis: { type: "linear", ...places(values.map(spell), 24) }, at };
}

function settingsChart(settings, best, key, metric) {
  const { axis, at } = placeSettings(settings, key);
  const points = [...settings].reverse().flatMap((setting) => setting.runs.map((run, i) =>
    ({ run, setting, x: at(setting, (i + 0.5) / setting.runs.length - 0.5), y: run.metrics[metric] })));
  const size = points.length > CROWDED ? 6 : 8;
  // A stopped run's score is of an earlier step, so it has no place on this axis.
  const hasFailed = ({ run }) => ["failed", "damaged", "stopped"].includes(run.status);
  const failed = points.filter(hasFailed);
  const scored = points.filter((point) => !hasFailed(point) && Number.isFinite(point.y));
  const endOf = (run) => (isStopped(run) ? "stopped" : "failed");
  const ends = unique(failed.map(({ run }) => endOf(run))).sort();
  const range = healthyRange(metric, scored.map(({ y }) => [y]));
  const means = settings.map((setting) => ({ setting, ...spread(setting.runs, metric) }))
    .filter(({ setting, n }) => n && setting.runs.length > 1 && !setting.stoppedAt);

  function symbol({ run, setting, y }) {
    if (clamp(y, range) !== y) return y > 0 ? "triangle-up" : "triangle-down";
    if (!isFinished(run)) return "circle-open";
    return setting === best ? "star" : "circle";
  }
  const common = { mode: "markers", cliponaxis: false, hovertemplate: "%{text}<extra></extra>" };
  const traces = [{
    ...common,
    name: "mean",
    cliponaxis: true,
    x: means.map(({ setting }) => at(setting, 0)),
    y: means.map(({ mean }) => mean),
    error_y: { array: means.map(({ std }) => std ?? 0), color: "#1c2330", thickness: 1, width: 0 },
    marker: { symbol: "line-ew", size: 2 * size, line: { color: "#1c2330", width: 2 } },
    text: means.map((one) => tooltip(...one.setting.words.slice(0, 8), `${meanAndStd(one)} (n=${one.n})`)),
  }, {
    ...common,
    name: "runs",
    x: scored.map(({ x }) => x),
    y: scored.map(({ y }) => clamp(y, range)),
    marker: {
      opacity: 0.85,
      color: scored.map(({ run }) => run.color),
      size: scored.map(({ setting }) => (setting === best ? 1.5 * size : size)),
      symbol: scored.map(symbol),
      line: { width: 0 },
    },
    text: scored.map(({ run, y }) => tooltip(...aboutRun(run), short(y))),
  }, {
    ...common,
    name: "failed",
    yaxis: "y2",
    x: failed.map(({ x }) => x),
    y: failed.map(({ run }) => ends.indexOf(endOf(run))),
    marker: { symbol: "x-thin", size: 7, line: { color: failed.map(({ run }) => (isStopped(run) ? "#8b94a7" : RED)), width: 2 } },
    text: failed.map(({ run }) => tooltip(...aboutRun(run), run.status)),
  }];
  const strip = { ...places(ends), domain: [0, 0.1 * ends.length], zeroline: false, fixedrange: true, automargin: true };
  return {
    title: `${metric} against ${key}`,
    note: range && "A triangle stands for a value off the chart.",
    traces: traces.filter((trace) => trace.x.length),
    x: { ...axis, ...titled(key), anchor: failed.length ? "y2" : "y" },
    y: { domain: [failed.length ? 0.1 * ends.length + 0.04 : 0, 1], range: range && [range.bottom, range.top] },
    layout: failed.length ? { yaxis2: strip } : {},
  };
}

function drawSweep({ groups, rankings: [ranking], shown, metric }) {
  if (groups.length > 1 || shown.length < 2 || !metric) return draw("#sweep", []);
  const { group, settings, best } = ranking;
  const varied = (keys) => keys.filter((key) => unique(shown.map((run) => run.config[key] ?? null)).length > 1);
  let charts = varied(group.keys).slice(0, MOST_SWEPT).map((key) => settingsChart(settings, best, key, metric));
  if (!charts.length) { // One setting: its repeats are all that there is to compare.
    const alone = shown.map((run) => describeSetting(group, [run]));
    charts = varied(group.repeats).map((key) => settingsChart(alone, null, key, metric));
  }
  const repeated = settings.some((setting) => setting.runs.length > 1);
  const about = repeated ? `, with mean ± standard deviation over ${group.repeats.join(" and ")}` : "";
  $("#sweep .bar p").textContent = `${counted(settings.length, "setting")}${about}. A dot is a run, hollow until it completes.`;
  $("#sweep .grid").classList.toggle("crowded", shown.length > CROWDED);
  $("#settings").parentNode.hidden = !repeated; // It would say what the table of runs says.
  drawSettingsTable(ranking, metric);
  draw("#sweep", charts);
}

// One row a member, such as a category: a bar for one series, a dot each for several.
function familyChart(family, members, series) {
  function valueOf(one, name) {
    return one.runs.length > 1 ? spread(one.runs, name).mean : one.runs[0].metrics[name] ?? null;
  }
  const having = series.filter((one) => !comparable(one.runs).some(isStopped)).filter((one) => members.some((name) => valueOf(one, name) !== null)).slice(0, MOST_DOTTED);
  const rows = members
    .map((name) => ({ label: name.slice(family.length + 1), values: having.map((one) => valueOf(one, name)) }))
    .filter((row) => row.values.some((value) => value !== null));
  const first = (row) => row.values.find((value) => value !== null);
  const orders = {
    "": (a, b) => first(b) - first(a),
    lowest: (a, b) => first(a) - first(b),
    name: (a, b) => compare(a.label, b.label),
  };
  rows.sort(orders[$("#order").value]);

  const bars = { type: "bar", orientation: "h", texttemplate: "%{x:.3~g}", textposition: "outside", cliponaxis: false };
  const traces = having.map((one, i) => ({
    ...(having.length > 1 ? { mode: "markers" } : bars),
    name: plain(one.label),
    x: rows.map((row) => row.values[i]),
    y: rows.map((_, place) => place),
    marker: { color: one.color, size: 8, opacity: 0.85 },
    hovertext: rows.map((row) => tooltip(row.label, ...one.label.split(" ").slice(0, 8), short(row.values[i]))),
    hovertemplate: "%{hovertext}<extra></extra>",
  }));
  const labels = places(rows.map((row) => row.label));
  return {
    title: `${family}/*`,
    note: rows.length < members.length && `${members.length - rows.length} more have no value.`,
    height: 50 + 16 * rows.length,
    traces,
    having,
    x: { side: "top", rangemode: having.length > 1 ? "normal" : "tozero" },
    y: { ...labels, range: labels.range.reverse(), showgrid: having.length > 1, ticklabelstandoff: 6 },
    layout: { margin: { l: 44, r: 36, t: 28, b: 4 } },
  };
}

function drawFamilies({ series }) {
  const charts = [...families].map(([family, members]) => familyChart(family, members, series))
    .filter((chart) => chart.traces.length);
  const drawn = unique(charts.flatMap((chart) => chart.having));
  const averaged = drawn.some((one) => one.runs.length > 1);
  const notes = [averaged && "Means of the repeats.", series.length > MOST_DOTTED && `The first ${MOST_DOTTED} are drawn.`];
  $("#families .bar p").textContent = notes.filter(Boolean).join(" ");
  drawLegend("#families", series.length > 1 ? drawn : []);
  draw("#families", charts);
}

// Stacked bars, one for each label. `seconds(part)` gives their heights.
function timeChart(title, axis, labels, seconds) {
  // A long host name is left to the tooltip. A run's name is told by its end.
  const tickOf = (label) => cutFront(axis === "rank" ? label.replace(/ on .{13,}/, "") : label, 20);
  return {
    title,
    x: { type: "category", ...titled(axis), labelalias: Object.fromEntries(labels.map((label) => [plain(label), plain(tickOf(label))])) },
    y: titled("seconds"),
    layout: { barmode: "stack", bargap: labels.length < 4 ? 0.6 : 0.25 },
    traces: PARTS.map(({ part, label, color }) => ({
      type: "bar",
      name: label,
      x: labels.map(plain),
      y: seconds(part),
      marker: { color },
      hovertext: labels.map((name) => tooltip(...name.match(/.{1,30}/gs))),
      hovertemplate: `%{hovertext}<br>${label}: %{y:.3~g} s<extra></extra>`,
    })),
  };
}

function drawTime({ shown }) {
  const countRanks = (run) => Math.max(0, ...Object.values(run.seconds).map((ranks) => ranks.length));
  const mean = (ranks = []) => sum(ranks) / ranks.length;
  const timed = shown.filter(countRanks);
  const charts = [timeChart("Each run since its latest start, mean of its ranks", "run",
    timed.map((run) => run.label), (part) => timed.map((run) => mean(run.seconds[part])))];

  const parallel = timed.filter((run) => countRanks(run) > 1);
  const [worst] = [...parallel].sort((a, b) => b.slowdown - a.slowdown);
  const name = offer("timed", parallel.map((run) => [run.name, `Run ${run.label}`]), worst?.name);
  const run = parallel.find((other) => other.name === name);
  $("#slowest").textContent = "";
  if (run) {
    const ranks = Array.from({ length: countRanks(run) }, (_, rank) =>
      (run.hosts[rank] ? `${rank} on ${run.hosts[rank]}` : `${rank}`));
    charts.push(timeChart(`Each rank of run ${run.label}`, "rank", ranks, (part) => run.seconds[part] ?? []));
    if (run.straggler) {
      $("#slowest").textContent = `In run ${run.label}, ${run.straggler} than the others.`;
    } else if (run.slowest_rank !== null) {
      $("#slowest").textContent = `In run ${run.label}, the slowest rank is ${ranks[run.slowest_rank]}.`;
    }
  }
  drawLegend("#time", PARTS);
  draw("#time", timed.length ? charts : []);
}
