// The charts of values by step.

const FEW_CURVES = 8;
const MOST_BANDS = 12; // More runs' bands than this would hide the lines.

const definedValues = (curve) => curve.mean.filter((value) => value !== null);

// Whether its loss is not finite, ended far above where it began, or never fell as a repeat's did.
function hasDiverged(run) {
  if (run.status === "failed") return /is not finite/.test(run.cause ?? "");
  const firstOf = ({ curves }) => curves["train/loss"] && definedValues(curves["train/loss"])[0];
  const repeats = run.group.settings.find((numbers) => numbers.includes(runs.indexOf(run))).map((number) => runs[number]);
  const first = lowest(repeats.map(firstOf).filter((value) => value > 0));
  const others = repeats.filter((other) => other.step === run.step && other.loss > 0);
  if (run.loss === null) return Object.hasOwn(run.losses, "train/loss");
  return run.loss > 100 * first || (run.loss >= 0.9 * first && run.loss > 5 * lowest(others.map(({ loss }) => loss)));
}

// The curve's height at a step, between its points or at its nearer end.
function heightAt({ step, mean }, at) {
  const known = step.map((x, i) => [x, mean[i]]).filter(([, y]) => y !== null);
  const after = known.findIndex(([x]) => x >= at);
  if (after <= 0) return known.at(after)?.[1];
  const [x0, y0] = known[after - 1];
  const [x1, y1] = known[after];
  return y0 + (y1 - y0) * (at - x0) / (x1 - x0);
}

// For tooltips: the epoch at each of these rising steps.
function epochsAt(run, steps) {
  const { step, mean } = run.curves.epoch ?? {};
  let i = 0;
  return steps.map((at) => {
    while (step && i < step.length - 1 && step[i] < at) i++;
    return step ? `, epoch ${Math.round(mean[i])}` : "";
  });
}

// The lowest and highest values behind a thinned curve's means.
function bandTrace(run, { step, mean, low, high }) {
  const forth = step.map((_, i) => i).filter((i) => mean[i] !== null);
  const back = [...forth].reverse();
  return {
    name: "band",
    x: [...forth, ...back].map((i) => step[i]),
    y: [...forth.map((i) => low[i]), ...back.map((i) => high[i])],
    mode: "none",
    fill: "toself",
    fillcolor: `${run.color}22`,
    hoverinfo: "skip",
  };
}

function curveTraces(run, name, { banded, bold, range }) {
  const curve = run.curves[name];
  const meta = [tooltip(...aboutRun(run))];
  const traces = curve.low && banded ? [bandTrace(run, curve)] : [];
  // A point between two gaps has no line to stand on.
  const sparse = curve.step.length < 25 || curve.mean.includes(null);
  traces.push({
    name: plain(run.name),
    meta,
    x: curve.step,
    y: curve.mean,
    text: epochsAt(run, curve.step),
    mode: sparse ? "lines+markers" : "lines",
    line: { color: run.color, width: bold ? 2.2 : 1.3 },
    marker: { size: curve.step.length < 25 ? 4 : 2 },
    hovertemplate: "%{meta[0]}<br>step %{x:d}%{text}: %{y:.4~g}<extra></extra>",
  });

  const stopped = ["failed", "interrupted", "stopped"].includes(run.status);
  const marks = [
    ["restart", "diamond", run.restarts],
    ["skipped", "triangle-down", name.startsWith("train/") ? unique(run.skips.map((skip) => skip.step)) : []],
    ["stopped", "x-thin", stopped ? [Math.max(run.step, curve.step.at(-1))] : []],
  ];
  for (const [what, symbol, steps] of marks.filter((mark) => mark[2].length)) {
    traces.push({
      name: what,
      meta,
      x: steps,
      y: steps.map((at) => clamp(heightAt(curve, at), range)),
      mode: "markers",
      marker: { symbol, size: 8, color: "white", line: { color: run.color, width: 2 } },
      cliponaxis: false,
      hovertemplate: `%{meta[0]}<br>${what} at step %{x:d}<extra></extra>`,
    });
  }
  return traces;
}

function curveChart(name, having, winners) {
  const log = Boolean(state.get("log"));
  const drawable = (run) => definedValues(run.curves[name]).filter((value) => !log || value > 0);
  const drawn = having.filter((run) => drawable(run).length);
  const range = healthyRange(name, drawn.map(drawable));
  const notes = [];
  const y = scale(log);
  if (range) {
    if (log) Object.assign(range, { bottom: range.low / 1.2, top: range.high * 1.2 });
    y.range = [range.bottom, range.top].map((end) => (log ? Math.log10(end) : end));
    const off = runs.filter((run) => drawn.includes(run) && !drawable(run).every(range.within));
    const peak = highest(off.flatMap(drawable).map(Math.abs));
    notes.push(`Off the chart: ${nameRuns(off)}, as far as ${short(peak, 2)}.`);
  }
  if (log && having.some((run) => definedValues(run.curves[name]).some((value) => value <= 0))) {
    notes.push("A log scale leaves out values of 0 or less.");
  }
  const banded = having.length <= MOST_BANDS;
  const steps = having.flatMap((run) => [...run.curves[name].step, ...run.restarts]);
  const wholeSteps = highest(steps) - lowest(steps) < 6 ? { dtick: 1 } : {};
  return {
    title: name,
    note: notes.join(" "),
    traces: having.flatMap((run) => curveTraces(run, name, { banded, range, bold: winners.has(run) })),
    x: { ...titled("step"), exponentformat: "SI", ...wholeSteps },
    y,
  };
}

function drawCurves({ shown, series, rankings, metric }) {
  const having = (name) => shown.filter((run) => Object.hasOwn(run.curves, name));
  const losses = unique(shown.flatMap((run) => Object.keys(run.losses))).slice(0, FEW_LOSSES);
  const first = [...losses, ...fewMetrics(shown, metric).map((name) => `eval/${name}`), "train/lr", "train/grad_norm"];
  const rest = unique(shown.flatMap((run) => Object.keys(run.curves)))
    .filter((name) => name !== "epoch" && !inFamily.has(name.replace(/^eval\//, "")));
  rest.sort((a, b) => b.startsWith("train/") - a.startsWith("train/"));
  // A chart of one constant, such as the number of samples, says nothing.
  const varies = (name) => unique(having(name).flatMap((run) => definedValues(run.curves[name]))).length > 1;
  const names = unique([...first, ...rest]).filter((name) => having(name).length && (losses.includes(name) || varies(name)));

  $("#every + span").textContent = `All ${names.length} charts`;
  $("#every").parentNode.hidden = names.length <= FEW_CURVES;
  const winners = new Set(rankings.flatMap(({ best }) => best?.runs ?? []));
  const bestLast = series.flatMap((one) => one.runs).reverse(); // So that they lie on top.
  const charts = names.slice(0, state.get("every") ? Infinity : FEW_CURVES).map((name) =>
    curveChart(name, bestLast.filter((run) => Object.hasOwn(run.curves, name)), winners));
  const plotted = series.filter((one) => one.runs.some((run) => Object.keys(run.curves).length));
  drawLegend("#curves", runs.length > 1 ? plotted : []);
  draw("#curves", charts);
}
