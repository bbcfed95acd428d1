// The tables of settings, of runs, and of restarts and skips.

const FEW_METRICS = 4;
const FEW_KEYS = 6;
const FEW_LOSSES = 3;

// Fills a sortable table, less its empty columns. A column is {name, value, show, className, tier}:
// `value(item)` sorts, within each `tier(item)`, and `show(item)` is what the cell holds if not that.
function drawTable(id, allColumns, items, rowClass = () => "") {
  const columns = allColumns.filter((column, i) => i === 0 || items.some((item) => column.value(item) != null));
  const order = state.get(id); // Such as "+step".
  const sign = order.startsWith("-") ? -1 : 1;
  const sorter = columns.find((column) => column.name === order.slice(1));
  const known = sorter ? items.filter((item) => sorter.value(item) != null) : [];
  const tier = (item) => sorter.tier?.(item) ?? 0;
  known.sort((a, b) => tier(b) - tier(a) || sign * compare(sorter.value(a), sorter.value(b)));

  function heading(column, i) {
    const next = column === sorter && sign > 0 ? "-" : "+";
    const onclick = () => choose({ [id]: next + column.name });
    const cell = element("th", { title: column.name }, column.before,
      element("button", { id: `${id}-column-${i}`, onclick }, column.name));
    if (column === sorter) cell.ariaSort = sign > 0 ? "ascending" : "descending";
    return cell;
  }
  function cell(column, item) {
    const value = column.value(item);
    if (value == null) return element("td", {}, "–");
    const content = column.show ? column.show(item) : short(value);
    return element("td", { title: value, className: column.className ?? "" }, content);
  }
  const rows = unique([...known, ...items]).map((item) =>
    element("tr", { className: rowClass(item) }, ...columns.map((column) => cell(column, item))));
  $(`#${id}`).replaceChildren(
    element("thead", {}, element("tr", {}, ...columns.map(heading))), element("tbody", {}, ...rows));
}

const swatch = (color) => element("span", { className: "swatch", style: `background: ${color}` });

// Scores of different steps are never sorted together. `step` is null for those of a run's end.
const tierOf = (step) => step ?? Number.MAX_SAFE_INTEGER;
const atStep = (step) => (step === null ? "" : ` at step ${step}`);

const exactColumn = (name, value) => ({ name, value, show: (item) => spell(value(item)) });

// The first metrics, and the one that the reader chose.
const fewMetrics = (some, chosen) => unique([...headlineMetrics(some).slice(0, FEW_METRICS), chosen].filter(Boolean));

function drawSettingsTable({ group, settings, best, scored }, metric) {
  const members = settings.flatMap((setting) => setting.runs);
  const ofMetric = (split, field) => (name) => ({
    name: `${split}/${name}`,
    value: (setting) => spread(setting.runs, name, field).mean,
    tier: (setting) => tierOf(setting.stoppedAt),
    show(setting) {
      const result = spread(setting.runs, name, field);
      const count = result.n < comparable(setting.runs).length ? ` (n=${result.n})` : "";
      return meanAndStd(result) + count + atStep(setting.stoppedAt);
    },
  });
  const finished = (setting) => setting.runs.filter(isFinished).length;
  function note(setting) {
    const parts = leftOut(setting);
    if (setting === best) parts.unshift("best");
    if (setting.stoppedAt) parts.unshift("stopped");
    const diverged = setting.runs.filter(hasDiverged).length;
    if (diverged) parts.push(`diverged in ${counted(diverged, "run")}`);
    else if (setting.p >= SIGNIFICANT && !best.runs.some(hasDiverged)) parts.push("within noise of the best");
    return parts.join("; ") || null;
  }
  function name(setting) {
    const colors = unique(setting.runs.map((run) => run.color));
    const place = scored.includes(setting) ? `${scored.indexOf(setting) + 1}` : "–";
    return element("span", {}, `${place} `, ...colors.map(swatch));
  }
  const [first, ...further] = fewMetrics(members, metric).map(ofMetric("eval", "metrics"));
  const [firstTest, ...furtherTests] = testMetrics(members).slice(0, FEW_METRICS).map(ofMetric("test", "test_metrics"));
  const ofKey = (key) => exactColumn(key, (setting) => setting.runs[0].config[key]);
  const columns = [
    { name: "rank", value: (setting) => settings.indexOf(setting) + 1, show: name },
    first,
    firstTest,
    { name: "finished", value: finished, show: (setting) => `${finished(setting)}/${setting.runs.length}` },
    ...group.keys.slice(0, FEW_KEYS).map(ofKey),
    { name: "note", value: note },
    ...further,
    ...furtherTests,
    ...group.keys.slice(FEW_KEYS).map(ofKey),
    { name: "runs", value: (setting) => setting.runs.map((run) => run.label).join(", ") },
  ];
  drawTable("settings", columns.filter(Boolean), settings, (setting) => (setting === best ? "best" : ""));
}

const untickedNames = () => new Set(JSON.parse(state.get("unticked") || "[]"));

function tickBox(id, some, unticked) {
  const ticked = some.filter((run) => !unticked.has(run.name));
  return element("input", {
    id,
    type: "checkbox",
    checked: ticked.length === some.length,
    indeterminate: ticked.length > 0 && ticked.length < some.length,
    ariaLabel: some.length === 1 ? `Show run ${some[0].label}` : "Show all these runs",
    onchange() {
      for (const run of some) {
        if (this.checked) unticked.delete(run.name);
        else unticked.add(run.name);
      }
      choose({ unticked: unticked.size ? JSON.stringify([...unticked]) : "" });
    },
  });
}

function drawRuns({ scope, matching, groups, rankings, metric }) {
  const unticked = untickedNames();
  const winners = new Set(rankings.flatMap(({ best }) => best?.runs.filter(isFinished) ?? []));
  const swept = unique(groups.flatMap((group) => [...group.keys, ...group.repeats]));
  const configured = scope.filter((run) => run.status !== "waiting" && Object.keys(run.config).length);
  const differing = unique(configured.flatMap((run) => Object.keys(run.config)))
    .filter((key) => unique(configured.map((run) => run.config[key] ?? null)).length > 1);
  const losses = unique(scope.flatMap((run) => Object.keys(run.losses)));

  const few = {
    keys: swept.slice(0, FEW_KEYS), losses: losses.slice(0, FEW_LOSSES), metrics: fewMetrics(scope, metric),
    tests: testMetrics(scope).slice(0, FEW_METRICS),
  };
  const all = {
    keys: unique([...swept, ...differing]),
    losses,
    metrics: unique([...few.metrics, ...metricsOf(scope).filter((name) => !inFamily.has(name))]),
    tests: testMetrics(scope),
  };
  const more = Object.values(all).flat().length - Object.values(few).flat().length;
  $("#wide + span").textContent = counted(more, "more column");
  $("#wide").parentNode.hidden = !more;
  const shown = state.get("wide") ? all : few;

  const name = (run) => element("label", {}, tickBox(`tick-${runs.indexOf(run)}`, [run], unticked), swatch(run.color), run.label);
  const status = (run) => element("span", { className: `status ${run.status}` }, run.status);
  const stepOf = (run) => (isStopped(run) ? run.step : null);
  // Status and objective come first, so that a phone shows them however many keys there are.
  const metrics = shown.metrics.map((one) => ({
    name: `eval/${one}`,
    value: (run) => run.metrics[one],
    tier: (run) => tierOf(stepOf(run)),
    show: (run) => short(run.metrics[one]) + atStep(stepOf(run)),
  }));
  const tests = shown.tests.map((one) => ({ name: `test/${one}`, value: (run) => run.test_metrics[one] }));
  drawTable("runs", [
    { name: "run", value: (run) => run.label, show: name, before: tickBox("tick-all", matching, unticked) },
    { name: "status", value: (run) => run.status, show: status },
    ...metrics.slice(0, 1),
    ...tests.slice(0, 1),
    ...shown.keys.map((key) => exactColumn(key, (run) => run.config[key])),
    { name: "step", value: (run) => run.step, show: (run) => [run.step, run.max_steps].filter((n) => n != null).join("/") },
    { name: "epoch", value: (run) => run.epoch },
    { name: "eta", value: (run) => run.eta, show: (run) => run.eta_text },
    ...shown.losses.map((loss) => ({ name: loss, value: (run) => run.losses[loss] })),
    ...metrics.slice(1),
    ...tests.slice(1),
    { name: "restarts", value: (run) => run.restarts.length || null },
    { name: "slurm", value: (run) => run.slurm_job },
    { name: "note", value: (run) => run.note || null, className: "note" },
  ], matching, (run) => (winners.has(run) ? "best" : ""));
  $("#list").hidden = !matching.length;
}

function drawEvents({ shown }) {
  const events = shown.flatMap((run) => {
    const restarts = run.restarts.map((step, i) => ({ step, what: "restart", cause: run.restart_causes[i] }));
    return [...restarts, ...run.skips].sort((a, b) => a.step - b.step).map((event) => ({ ...event, run }));
  });
  const cutShort = shown.filter((run) => run.skips.length < run.skipped_steps + run.skipped_samples);
  $("#events .bar p").textContent = cutShort.length ? `skipped.jsonl has the later skips of ${nameRuns(cutShort)}.` : "";
  drawTable("happened", [
    { name: "run", value: (event) => event.run.label, show: (event) => element("span", {}, event.run.label) },
    exactColumn("step", (event) => event.step),
    { name: "event", value: (event) => event.what },
    { name: "cause", value: (event) => event.cause, show: (event) => firstLine(event.cause), className: "prose" },
  ], events);
  $("#events").hidden = !events.length;
}
