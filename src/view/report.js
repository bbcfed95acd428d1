// Chooses the runs to show, and draws the whole page from that choice. report.py gathered the data.

const ALL = "All runs";

// `key=value` or `key=a,b` wants the whole value, of that key or of one that ends in `.key`.
function hasValue(run, key, wanted) {
  function isWanted(value) {
    return [wanted, ...wanted.split(",")].some((one) => one === String(value).toLowerCase() || isSameNumber(one, value));
  }
  const fields = [...Object.entries(run.config), ["status", run.status], ["run", run.label]];
  const exact = fields.filter(([name]) => name.toLowerCase() === key);
  const ending = fields.filter(([name]) => name.toLowerCase().endsWith(`.${key}`));
  return (exact.length ? exact : ending).some(([, value]) => isWanted(value));
}

// A run must match every word. Quotes keep a value with spaces together.
function matches(run, filter) {
  const words = filter.toLowerCase().replace(/\s*=\s*/g, "=").match(/(?:"[^"]*"|\S)+/g) ?? [];
  return words.map((word) => word.replaceAll('"', "")).every((word) => {
    const [, key, wanted] = word.match(/^([^=]+)=(.*)$/) ?? [];
    if (key) return hasValue(run, key, wanted);
    if (Number.isFinite(Number(word))) { // A number is a run's name or a value, never a part of one.
      return run.name.split("/").includes(word) || run.words.some((one) => isSameNumber(word, one.split("=").at(-1)));
    }
    return [run.name, run.status, run.note, ...run.words].join(" ").toLowerCase().includes(word);
  });
}

// One sweep at a time, and at first the one that was active last. Without a sweep, everything.
function chooseGroups() {
  const updated = (group) => highest(group.runs.map((run) => run.updated ?? 0));
  const [latest] = report.groups.slice(0, report.sweeps).sort((a, b) => updated(b) - updated(a));
  const options = report.groups.map((group) => [group.name, `${group.name}: ${group.tally}`]);
  if (options.length > 1) options.push([ALL, `${ALL}: ${report.tally}`]);
  const name = offer("group", options, latest?.name ?? options.at(-1)[0]);
  return report.groups.filter((group) => name === ALL || group.name === name);
}

// All that the sections are drawn from.
function currentView() {
  const groups = chooseGroups();
  const scope = groups.flatMap((group) => group.runs);
  for (const run of runs) {
    const inOwnSweep = groups.length === 1 && report.groups.indexOf(run.group) < report.sweeps;
    run.label = inOwnSweep ? run.name.split("/").at(-1) : run.name;
  }
  const filter = state.get("filter");
  const unticked = untickedNames();
  const matching = scope.filter((run) => matches(run, filter));
  const shown = matching.filter((run) => !unticked.has(run.name));
  const rankings = groups.map((group) => rankSettings(group, new Set(shown)))
    .filter((ranking) => ranking.settings.length);
  const metrics = metricsOf(scope);
  return {
    groups,
    scope,
    matching,
    shown,
    rankings,
    elsewhere: runs.filter((run) => !groups.includes(run.group)),
    series: seriesOf(rankings),
    metric: offer("metric", metrics.map((name) => [name, name]), metrics[0]),
  };
}

function drawNotice({ scope, matching, shown }) {
  let text = `Everything here is of ${shown.length} of the ${scope.length} runs.`;
  if (!shown.length) text = "No run is ticked.";
  if (!matching.length) text = `No run matches “${state.get("filter")}”.`;
  $("#nothing span").textContent = text;
  $("#nothing").hidden = shown.length === scope.length;
  $("#summary").hidden = !shown.length;
}

const CHECKBOXES = ["log", "every", "wide"];
const SECTIONS = [drawNotice, drawVerdict, drawProblems, drawSweep, drawRuns, drawCurves, drawFamilies,
  drawSamples, drawEvents, drawTime];

function render() {
  const focused = document.activeElement;
  const heightOnScreen = focused.getBoundingClientRect().top;

  $("#filter").value = state.get("filter");
  $("#order").value = state.get("order");
  for (const id of CHECKBOXES) $(`#${id}`).checked = Boolean(state.get(id));
  const view = currentView();
  for (const drawSection of SECTIONS) drawSection(view);

  // The control in use stays under the pointer, though the sections above it have changed.
  const control = focused.id && document.getElementById(focused.id);
  if (control?.offsetParent) {
    control.focus({ preventScroll: true });
    scrollBy(0, control.getBoundingClientRect().top - heightOnScreen);
  }
}

for (const group of report.groups) {
  group.runs = group.settings.flat().sort(compare).map((number) => runs[number]);
  for (const run of group.runs) {
    run.group = group;
    run.words = assignments(run, [...group.keys, ...group.repeats]);
  }
}
assignColours();
document.title = report.title;
$("#title").textContent = report.title;
$("#subtitle").textContent = `${report.tally} · as of ${report.time}`;

for (const menu of document.querySelectorAll("select")) {
  menu.onchange = () => choose({ [menu.id]: menu.value });
}
for (const id of CHECKBOXES) {
  $(`#${id}`).onchange = ({ target }) => choose({ [id]: target.checked });
}
let typing;
$("#filter").oninput = ({ target }) => {
  clearTimeout(typing);
  typing = setTimeout(() => choose({ filter: target.value }), 200);
};
$("#reset").onclick = () => choose({ filter: "", unticked: "" });

function openAddress() {
  state.load();
  render();
}
addEventListener("hashchange", openAddress);
openAddress();
