// What the shown runs amount to: their settings ranked, how sure that is, and their colours.

const PALETTE = ["#3a6fd8", "#e8862a", "#2a9d6f", "#d6455d", "#8a5cd0", "#1fa7c4", "#a9742f",
  "#d667b8", "#7a9a1f", "#27304a"];
const GREY = "#b9c0cc";
const SIGNIFICANT = 0.05;
const FEW_RUNS = 6; // Up to so many, even repeats each get a colour of their own.
const LARGE_FAMILY = 16;

const isFinished = (run) => run.status === "completed";

// The mean, the sample standard deviation and the count, over the finished runs that have the metric.
function spread(some, metric, field = "metrics") {
  const values = some.filter(isFinished).map((run) => run[field][metric]).filter(Number.isFinite);
  const n = values.length;
  const mean = n ? sum(values) / n : null;
  if (n < 2) return { n, mean, std: null };
  const squares = unique(values).length > 1 ? sum(values.map((value) => (value - mean) ** 2)) : 0;
  return { n, mean, std: Math.sqrt(squares / (n - 1)) };
}

function meanAndStd({ mean, std }) {
  return std === null ? short(mean) : `${short(mean)} ± ${short(std, 2)}`;
}

// The two-sided p-value of Welch's t-test. Null where the noise cannot be estimated.
function welch(a, b) {
  if (a.n < 2 || b.n < 2) return null;
  const [va, vb] = [a, b].map(({ std, n }) => std ** 2 / n);
  if (!(va + vb > 0 && Number.isFinite(va + vb))) return null;
  const t = Math.abs(a.mean - b.mean) / Math.sqrt(va + vb);
  const share = va / (va + vb);
  const freedom = 1 / (share ** 2 / (a.n - 1) + (1 - share) ** 2 / (b.n - 1));
  // With t = sqrt(freedom) tan(angle), Student's density becomes cos(angle)^(freedom - 1).
  function areaBeyond(angle) {
    const slices = 400;
    const width = (Math.PI / 2 - angle) / slices;
    const heights = Array.from({ length: slices }, (_, i) => Math.cos(angle + (i + 0.5) * width));
    return width * sum(heights.map((height) => height ** (freedom - 1)));
  }
  return areaBeyond(Math.atan(t / Math.sqrt(freedom))) / areaBeyond(0);
}

// Which runs a setting's mean leaves out, such as ["1 failed"].
function leftOut(setting) {
  const missing = setting.runs.filter((run) => !isFinished(run)
    || (run.objective && !Number.isFinite(run.metrics[run.objective])));
  const why = (run) => (isFinished(run) ? `without ${run.objective}` : run.status);
  return [...groupBy(missing, why)].map(([reason, some]) => `${some.length} ${reason}`);
}

function describeSetting(group, members) {
  const [first] = members;
  const { objective = null, mode = "max" } = members.find((run) => run.objective) ?? {};
  const result = spread(members, objective);
  // Rounded, so that the order of a sum breaks no tie.
  const score = result.n ? Number(result.mean.toPrecision(12)) * (mode === "min" ? -1 : 1) : null;
  const words = assignments(first, group.keys);
  const label = words.length ? words.join(" ") : nameRuns(members);
  return { runs: members, words, label, objective, mode, result, score };
}

// A group's settings among the shown runs, best mean first. `p` tests each against the best.
function rankSettings(group, shown) {
  const settings = group.settings
    .map((numbers) => numbers.map((number) => runs[number]).filter((run) => shown.has(run)))
    .filter((members) => members.length)
    .map((members) => describeSetting(group, members));
  const scored = settings.filter((setting) => setting.score !== null).sort((a, b) => b.score - a.score);
  const best = settings.length > 1 ? scored[0] : undefined;
  for (const setting of scored.slice(1)) setting.p = welch(best.result, setting.result);
  return { group, best, scored, settings: unique([...scored, ...settings]) };
}

// Colours the shown runs, by setting where there are many. Returns the legend's entries, best first.
function assignColours(rankings, shown) {
  // Of several sweeps, the best of each come first.
  const settings = rankings
    .flatMap((ranking) => ranking.settings.map((setting, place) => ({ ...setting, place })))
    .sort((a, b) => a.place - b.place);
  for (const setting of rankings.length > 1 ? settings : []) {
    if (setting.words.length) setting.label = `${setting.runs[0].group.name}: ${setting.label}`;
  }
  const bySetting = shown.length > FEW_RUNS && settings.length > 1 && settings.length < shown.length;
  const ofRun = (run) => ({ runs: [run], label: [`run ${run.label}`, ...run.words.slice(0, 4)].join(" ") });
  const series = bySetting ? settings : settings.flatMap((setting) => setting.runs.map(ofRun));
  for (const run of runs) run.color = GREY;
  series.forEach((one, rank) => {
    one.color = PALETTE[rank] ?? GREY;
    for (const run of one.runs) run.color = one.color;
  });
  return series;
}

// `AP/person` is of the family `AP`, since `AP` is a metric too, or since there are so many like it.
function findFamilies(metrics) {
  const known = new Set(metrics);
  const objectives = new Set(runs.map((run) => run.objective));
  function parentOf(name) {
    const parts = name.split("/");
    const prefixes = parts.slice(1).map((_, i) => parts.slice(0, i + 1).join("/"));
    return prefixes.find((prefix) => known.has(prefix)) ?? prefixes.at(-1);
  }
  const families = groupBy(metrics.filter((name) => name.includes("/") && !objectives.has(name)), parentOf);
  return new Map([...families].filter(([parent, members]) =>
    members.length >= (known.has(parent) ? 2 : LARGE_FAMILY)));
}

const families = findFamilies(report.metrics);
const inFamily = new Set([...families.values()].flat());

// The metrics that these runs have: the objectives first, and the members of families last.
function metricsOf(some) {
  const having = report.metrics.filter((name) => some.some((run) => Number.isFinite(run.metrics[name])));
  const objectives = having.filter((name) => some.some((run) => run.objective === name));
  return unique([...objectives, ...having.filter((name) => !inFamily.has(name)), ...having]);
}

// The same, less the members of families, and less a count that never varies, such as of samples.
function headlineMetrics(some) {
  function isFixedCount(name) {
    const values = unique(some.map((run) => run.metrics[name]).filter(Number.isFinite));
    return values.length === 1 && Number.isInteger(values[0]) && values[0] > 100;
  }
  return metricsOf(some).filter((name, i) => i === 0 || !(inFamily.has(name) || isFixedCount(name)));
}

// The test set's metrics, in the order of the evaluation's. They are shown, and rank nothing.
function testMetrics(some) {
  const having = unique(some.flatMap((run) => Object.keys(run.test_metrics)));
  const inOrder = unique([...metricsOf(some).filter((name) => having.includes(name)), ...having]);
  return inOrder.filter((name) => !inFamily.has(name));
}
