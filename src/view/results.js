// What the shown runs amount to: their settings ranked, how sure that is, and their colours.

const PALETTE = ["#3a6fd8", "#e8862a", "#2a9d6f", "#d6455d", "#8a5cd0", "#1fa7c4", "#a9742f",
  "#d667b8", "#7a9a1f", "#27304a"];
const SIGNIFICANT = 0.05;
const FEW_RUNS = 6; // Up to so many, even repeats each get a colour of their own.
const LARGE_FAMILY = 16;

const isFinished = (run) => run.status === "completed";

const isStopped = (run) => run.status === "stopped";

// The completed runs. If there are none, those that halving stopped furthest on.
function comparable(some) {
  const furthest = highest(some.filter(isStopped).map((run) => run.step));
  return some.filter(some.some(isFinished) ? isFinished : (run) => isStopped(run) && run.step === furthest);
}

// The mean, the sample standard deviation and the count, over the comparable runs that have the metric.
function spread(some, metric, field = "metrics") {
  const values = comparable(some).map((run) => run[field][metric]).filter(Number.isFinite);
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
  const kept = comparable(setting.runs);
  const missing = setting.runs.filter((run) => !kept.includes(run)
    || (run.objective && !Number.isFinite(run.metrics[run.objective])));
  const why = (run) => (kept.includes(run) ? `without ${run.objective}` : run.status);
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
  const stoppedAt = comparable(members).find(isStopped)?.step ?? null;
  return { runs: members, words, label, objective, mode, result, score, stoppedAt };
}

// A group's settings among the shown runs, best mean first. `p` tests each against the best.
function rankSettings(group, shown) {
  const settings = group.settings
    .map((numbers) => numbers.map((number) => runs[number]).filter((run) => shown.has(run)))
    .filter((members) => members.length)
    .map((members) => describeSetting(group, members));
  const byScore = settings.filter((setting) => setting.score !== null).sort((a, b) => b.score - a.score);
  const scored = byScore.filter((setting) => setting.stoppedAt === null);
  const stopped = byScore.filter((setting) => setting.stoppedAt !== null).sort((a, b) => b.stoppedAt - a.stoppedAt);
  const best = settings.length > 1 ? scored[0] : undefined;
  for (const setting of scored.slice(1)) setting.p = welch(best.result, setting.result);
  return { group, best, scored, stopped, settings: unique([...scored, ...stopped, ...settings]) };
}

// Past the palette, pale hues that lie far from those before them.
function colourAt(place) {
  const channel = (shift) => Math.round(175 + 45 * Math.cos(place * 2.4 + shift)).toString(16);
  return PALETTE[place] ?? `#${[0, 2.1, 4.2].map(channel).join("")}`;
}

// Gives each run its colour, once, whatever is shown later. Among many, a setting's repeats share one.
function assignColours() {
  let place = 0;
  const rankings = report.groups.map((group) => rankSettings(group, new Set(runs)));
  rankings.forEach(({ group, settings }) => {
    const count = group.runs.length;
    group.bySetting = count > FEW_RUNS && settings.length > 1 && settings.length < count;
    const series = settings.flatMap((setting) => (group.bySetting ? [setting.runs] : setting.runs.map((run) => [run])));
    // The first of each group get the palette, from where the last group's ended.
    series.forEach((members, i) => {
      const color = colourAt(i < PALETTE.length ? (place + i) % PALETTE.length : i);
      for (const run of members) run.color = color;
    });
    place += Math.min(series.length, PALETTE.length / 2);
  });
}

// The legend's entries, best first. Of several sweeps, the best of each come first.
function seriesOf(rankings) {
  const ofRun = (run) => ({ runs: [run], label: [`run ${run.label}`, ...run.words.slice(0, 4)].join(" ") });
  function entries(group, setting) {
    const isNamed = rankings.length > 1 && setting.words.length;
    if (!group.bySetting) return setting.runs.map(ofRun);
    return [{ runs: setting.runs, label: isNamed ? `${group.name}: ${setting.label}` : setting.label }];
  }
  return rankings
    .flatMap(({ group, settings }) => settings.map((setting, place) => ({ group, setting, place })))
    .sort((a, b) => a.place - b.place)
    .flatMap(({ group, setting }) => entries(group, setting))
    .map((one) => ({ ...one, color: one.runs[0].color }));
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
