// The first screen: which setting won, whether that is more than noise, and what went wrong.

const HEADLINE_METRICS = 6;

const line = (className, ...children) => element("p", { className }, ...children);
const strong = (text) => element("b", {}, text);

// In how many of the seeds or folds that both have, one setting beats the other.
function headToHead(best, second, repeats) {
  const score = (run) => run.metrics[best.objective] * (best.mode === "min" ? -1 : 1);
  const usable = (run) => isFinished(run) && Number.isFinite(run.metrics[best.objective]);
  const repeat = (run) => JSON.stringify(repeats.map((key) => run.config[key]));
  const rivals = new Map(second.runs.filter(usable).map((run) => [repeat(run), score(run)]));
  const shared = best.runs.filter((run) => usable(run) && rivals.has(repeat(run)));
  const won = shared.filter((run) => score(run) > rivals.get(repeat(run)));
  return shared.length > 1 ? ` It is ahead in ${won.length} of ${shared.length} shared repeats.` : "";
}

function judgeNoise({ group, scored, stopped }) {
  const [best, second] = scored;
  if (!second && stopped.length) return line("", `Halving stopped ${counted(stopped.length, "other setting")} on earlier scores.`);
  if (!second) return line("", "No other setting has a result to compare.");
  const changes = second.words.filter((word) => !best.words.includes(word));
  const isVariant = changes.length > 0 && changes.length < second.words.length;
  const name = isVariant ? `the same with ${changes.join(" ")}` : second.label;
  const rival = `${cut(name, 120)} (${meanAndStd(second.result)})`;
  if (best.score === second.score) return line("", strong("A tie "), `with ${rival}.`);

  const lead = `It leads ${rival} by ${short(best.score - second.score, 2)}.`;
  if (second.runs.some(hasDiverged)) return line("", strong("The second has diverged. "), lead);
  if (second.p === null) {
    let why = "To measure it, sweep seed=0,1,2 as well.";
    if (group.repeats.length) why = "Measuring it takes two finished runs of each.";
    if (best.result.n > 1 && second.result.n > 1) why = "Their repeats do not vary.";
    return line("", strong("Noise is unknown. "), `${lead} ${why}`);
  }
  const test = second.p < 0.001 ? "p\u00a0<\u00a00.001" : `p\u00a0=\u00a0${short(second.p, 2)}`;
  const verdict = second.p < SIGNIFICANT ? "Likely more than noise. " : "Could be noise. ";
  return line("", strong(verdict), lead, headToHead(best, second, group.repeats), ` Welch's t-test: ${test}.`);
}

// A setting that sometimes fails is judged by its lucky runs alone.
function warnOfMissing({ best, scored }) {
  const missing = leftOut(best).join(", ");
  const hasFailures = (setting) => setting.runs.some((run) => run.status === "failed");
  if (best.runs.some((run) => isFinished(run) && hasDiverged(run))) return line("warning", "It has diverged in a run.");
  if (!missing) return null;
  if (!hasFailures(best)) return line("warning", `Its mean leaves out ${missing}.`);
  const steady = scored.find((setting) => !hasFailures(setting));
  const instead = steady ? ` The best with no failure is ${cut(steady.label, 120)}.` : "";
  return line("warning", `Its mean leaves out ${missing}, which may flatter it.${instead}`);
}

// What the weights that were chosen scored on the test set.
function describeTest(some) {
  const scores = testMetrics(some).slice(0, HEADLINE_METRICS)
    .map((name) => `${name} ${meanAndStd(spread(some, name, "test_metrics"))}`);
  const step = some.length === 1 && some[0].test_step ? `, with the weights of step ${some[0].test_step}` : "";
  return scores.length ? line("", strong("Test: "), scores.join(" · "), step) : null;
}

function announceWinner(ranking) {
  const { best, group } = ranking;
  const over = group.repeats.length ? ` over ${counted(best.result.n, "run")}` : ` in ${nameRuns(best.runs)}`;
  const overrides = group.keys.map((key) => `${key}=${spell(best.runs[0].config[key])}`).join(" ");
  return [
    line("winner", `Best: ${cut(overrides || best.label, 200)}`),
    line("score", `${best.objective} `, strong(meanAndStd(best.result)), over),
    describeTest(best.runs),
    warnOfMissing(ranking),
    judgeNoise(ranking),
  ];
}

// The first metrics of these runs, in large print.
function figures(some, textOf) {
  const figure = (name) => element("div", {}, element("span", {}, name), strong(textOf(name)));
  return element("div", { className: "figures" }, ...headlineMetrics(some).slice(0, HEADLINE_METRICS).map(figure));
}

function describeOnlyRun(run) {
  const parts = [`Run ${run.label}`, ...run.words];
  if (!metricsOf([run]).length && !testMetrics([run]).length) parts.push("no metrics");
  else if (!isFinished(run)) parts.push(`${run.status}, so this is its latest evaluation`);
  return [figures([run], (name) => short(run.metrics[name])), describeTest([run]), line("faint", parts.join(" · "))];
}

function describeOnlySetting(setting) {
  const finished = setting.runs.filter(isFinished);
  const what = `Mean ± standard deviation over ${counted(finished.length, "run")}`;
  const missing = leftOut(setting);
  return [
    figures(finished, (name) => meanAndStd(spread(finished, name))),
    describeTest(finished),
    line("faint", [what, ...setting.words].join(" · ")),
    missing.length ? line("warning", `This leaves out ${missing.join(", ")}.`) : null,
  ];
}

function verdictOf(ranking) {
  const members = ranking.settings.flatMap((setting) => setting.runs);
  if (members.length === 1) return describeOnlyRun(members[0]);
  if (!members.some(isFinished)) return [line("", "No run has completed.")];
  if (ranking.settings.length === 1) return describeOnlySetting(ranking.settings[0]);
  if (ranking.best) return announceWinner(ranking);
  const objective = members.find((run) => run.objective)?.objective;
  return [line("", objective ? `No completed run has a value of ${objective}.` : "Set objective.metric to rank the settings.")];
}

function drawVerdict({ rankings }) {
  const blocks = rankings.map((ranking) => element("article", {},
    rankings.length > 1 ? element("h3", {}, ranking.group.name) : null, ...verdictOf(ranking)));
  $("#verdict > div").replaceChildren(...blocks);
}

// The swept values that these runs share and others lack, which may be what they suffer from.
function inCommon(some, shown) {
  const others = shown.filter((run) => run.group === some[0].group);
  const shared = (word) => some.every((run) => run.words.includes(word));
  const words = some[0].words.filter((word) => shared(word) && others.some((run) => !run.words.includes(word)));
  return words.length ? ` · ${words.slice(0, 4).join(" ")}` : "";
}

// Every trouble of a run, as {kind, status, text}. `status` gives it its colour.
function troublesOf(run) {
  const troubles = [];
  const add = (kind, text, status = "interrupted") => troubles.push({ run, kind, text, status });
  if (["failed", "damaged", "interrupted"].includes(run.status)) {
    add(run.status, run.cause ?? "No cause was recorded.", run.status);
  } else if (hasDiverged(run)) {
    add("diverged", run.loss === null ? "Its loss is not finite." : `Its loss rose to ${short(run.loss)}.`, "failed");
  }
  for (const [count, noun] of [[run.skipped_steps, "step"], [run.skipped_samples, "sample"]]) {
    const cause = run.skips.find((skip) => skip.what.startsWith(`skipped ${noun}`))?.cause;
    if (count) add(`skipped ${noun}s`, `${counted(count, noun)} skipped${cause ? `, first: ${cause}` : ""}`);
  }
  if (run.restarts.length) {
    const causes = unique(run.restart_causes.filter(Boolean));
    add("restarted", `${counted(run.restarts.length, "restart")}${causes.length ? ` after: ${causes.join("; ")}` : ""}`);
  }
  if (run.straggler) add("slowed", run.straggler);
  if (run.unread.length) add("unreadable", run.unread.join("; "));
  return troubles;
}

// A message less what differs from job to job: who raised it, numbers, samples, paths and advice.
function gist(text) {
  if (/is not finite/.test(firstLine(text))) return "not finite";
  return firstLine(text)
    .replace(/^rank \d+ on \S+( \(pid [^)]*\))?( raised)? | \[rank \d+ on .*\]$/g, "")
    .split(". ")[0]
    .replace(/\S*\/\S+/g, "path")
    .replace(/0x[\da-f]+|-?\d[\d.e+-]*|-?\b(nan|inf)\b/g, "0")
    .replace(/0(, 0)+/g, "0")
    .replace(/\.$/, "");
}

// Runs that suffered alike share one entry. The worst come first.
function drawProblems({ shown, elsewhere }) {
  const likeness = (trouble) => `${trouble.kind} ${gist(trouble.text)}`;
  const alike = [...groupBy(shown.flatMap(troublesOf), likeness).values()];
  const isMild = ([trouble]) => trouble.status === "interrupted";
  alike.sort((a, b) => isMild(a) - isMild(b) || b.length - a.length);

  const entries = alike.map((troubles) => {
    const [first] = troubles;
    const some = troubles.map((trouble) => trouble.run);
    const badge = element("span", { className: `status ${first.status}` }, first.kind);
    const clue = isMild(troubles) ? "" : inCommon(some, shown);
    const whose = unique(troubles.map(({ text }) => firstLine(text))).length > 1 ? `Run ${first.run.label}: ` : "";
    const summary = element("summary", {}, badge, " ", strong(nameRuns(some) + clue),
      element("span", { className: "cause" }, whose + firstLine(first.text)));
    const texts = [...groupBy(troubles, (trouble) => trouble.text)].map(([text, same]) =>
      element("div", {}, line("faint", nameRuns(same.map((trouble) => trouble.run))), element("pre", {}, text)));
    return element("details", {}, summary, ...texts);
  });
  if (!entries.length) entries.push(line("faint", "Nothing."));
  const troubled = elsewhere.filter((run) => troublesOf(run).length);
  if (troubled.length) {
    const show = element("button", { onclick: () => choose({ group: ALL }) }, "Show all");
    entries.push(line("faint", `Elsewhere in this report, ${counted(troubled.length, "run")} had trouble. `, show));
  }
  $("#problems > div").replaceChildren(...entries);
}
