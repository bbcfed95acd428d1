"""The report's page in headless Chromium. Each fixture is one visit, which several tests read."""

import json

import pytest
from PIL import Image
from runs.written import ONE_SLOW_RANK, starts, write_run, write_sweep
from scipy.stats import ttest_ind, ttest_ind_from_stats
from view.browser import browse

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("chromium")]


def columns(table):
    head, *rows = table
    return dict(zip(head, map(list, zip(*rows, strict=True)), strict=True))


def lines(chart):
    """The runs that have a line in this chart, and its colour."""
    return {trace["name"]: trace["color"] for trace in chart["traces"] if "color" in trace}


@pytest.fixture(scope="module")
def states(tmp_path_factory):
    """A sweep without repeats, with a job in every state."""
    root = tmp_path_factory.mktemp("report") / "rates"
    rates = [0.001, 0.01, 0.1, 1.0, 0.02, 0.03]
    write_sweep(root, [{"optim.lr": rate, "seed": 0} for rate in rates])
    restarted = starts(0, 15)
    restarted[1]["cause"] = "rank 1 died"
    results = [
        {"metrics": {"accuracy": 0.5}, "starts": restarted},
        {"metrics": {"accuracy": 0.9}, **ONE_SLOW_RANK},
        {"metrics": {"accuracy": 0.7}, "status": "running", "seconds_per_step": 1, "step": 30},
        {"status": "failed", "step": 0, "cause": "rank 0: the loss is nan\nin step 30"},
        {},
    ]
    folders = []
    for n, result in enumerate(results):
        config = {"seed": 0, "optim": {"lr": rates[n]}, "dist": {"nproc": 3 if n == 1 else 1}}
        rows = [{"step": s, "train/loss": n + 60 / s, "eval/samples": 9} for s in (10, 20, 30)]
        folders.append(write_run(root / str(n), config, rows, **result))
    (root / "4/result.json").write_text('{"status": "compl')
    skips = [{"step": 20, "cause": "a spike"}, {"step": 12, "cause": "no such file", "sample": 7}]
    (root / "0/skipped.jsonl").write_text("".join(json.dumps(skip) + "\n" for skip in skips))
    folders[2].claim()
    yield browse(
        [root],
        """
        seen.runs = table("runs");
        seen.events = table("happened");
        seen.verdict = texts("#verdict p");
        seen.problems = texts("#problems summary");
        seen.causes = texts("#problems pre");
        for (const section of ["curves", "sweep", "time"]) seen[section] = charts(section);
        seen.slowest = $("#slowest").textContent;
        seen.sorted = [0, 1].map(() => {
          click("#runs th button", "eval/accuracy");
          return names().join("");
        });
        $("#wide").click();
        seen.wide = table("runs")[0];
        $("#tick-1").click();
        seen.unticked = { curves: charts("curves"), time: charts("time") };
        seen.unticked.verdict = texts(".winner");
        """,
    )
    folders[2].release()


def test_the_table_has_every_run_and_the_keys_that_differ(states):
    column = columns(states["runs"])
    assert " ".join(column) == "run status eval/accuracy optim.lr step eta train/loss restarts note"
    assert " ".join(column["status"]) == "completed completed running failed damaged waiting"
    assert column["optim.lr"] == ["0.001", "0.01", "0.1", "1", "0.02", "0.03"]
    assert column["eta"][2] == "1m10s"
    assert column["step"][3] == "30/100"
    assert set(states["wide"]) - set(column) == {"dist.nproc"}


def test_the_table_sorts_both_ways_with_gaps_last(states):
    assert states["sorted"] == ["021345", "120345"]


def test_a_winner_without_repeats_claims_nothing_about_noise(states):
    assert states["verdict"][:2] == ["Best: optim.lr=0.01", "accuracy 0.9 in run 1"]
    assert states["verdict"][2].startswith("Noise is unknown. It leads lr=0.001 (0.5) by 0.4")


def test_every_trouble_is_named_with_its_cause(states):
    assert states["problems"][0] == "failed run 3 · lr=1rank 0: the loss is nan"
    assert states["causes"][0] == "rank 0: the loss is nan\nin step 30"
    assert states["causes"][2:] == [
        "1 step skipped, first: a spike",
        "1 sample skipped, first: no such file",
        "1 restart after: rank 1 died",
        "rank 1 on n2 is 4.0x slower",
    ]
    assert states["events"][1:] == [
        ["0", "12", "skipped sample 7", "no such file"],
        ["0", "15", "restart", "rank 1 died"],
        ["0", "20", "skipped step", "a spike"],
    ]


def test_curves_are_overlaid_with_restarts_skips_and_failures_marked(states):
    [(title, chart)] = states["curves"].items()
    traces = {trace["name"]: (trace["x"], trace["y"]) for trace in chart["traces"]}
    assert (title, sorted(lines(chart))) == ("train/loss", list("01234"))
    assert chart["drawn"] == len(traces) == 8
    assert traces["0"] == ([10, 20, 30], [6, 3, 2])
    assert traces["restart"] == ([15], [4.5])
    assert traces["skipped"] == ([20, 12], [3, 5.4])
    assert traces["stopped"] == ([30], [5])


def test_time_names_the_slowest_rank(states):
    ranks = states["time"]["Each rank of run 1"]
    parts = {trace["name"]: trace["y"] for trace in ranks["traces"]}
    assert states["slowest"] == "In run 1, rank 1 on n2 is 4.0x slower than the others."
    assert ranks["xticks"] == ["0 on n1", "1 on n2", "2 on n2"]
    assert (parts["data"], parts["waiting for ranks"]) == ([1, 31, 1], [30, 0, 30])


def test_an_unticked_run_leaves_everything(states):
    unticked = states["unticked"]
    assert sorted(lines(unticked["curves"]["train/loss"])) == list("0234")
    assert unticked["time"] == {}
    assert unticked["verdict"] == ["Best: optim.lr=0.001"]


# The luckiest run is in the second setting. None is a job that diverged and failed.
ACCURACIES = {
    (0.1, 16): [0.90, 0.92, None],
    (0.1, 160): [0.99, 0.80, 0.85],
    (1.0, 16): [0.50, 0.52, 0.51],
    (1.0, 160): [None, None, None],
}
SEEDS = 1, 2, 10


@pytest.fixture(scope="module")
def repeats(tmp_path_factory):
    """A sweep with seeds, beside a single run and an evaluation in another folder."""
    root = tmp_path_factory.mktemp("report")
    jobs = []
    for (rate, width), accuracies in ACCURACIES.items():
        for seed, accuracy in zip(SEEDS, accuracies, strict=True):
            result = {"metrics": {"accuracy": accuracy}}
            losses = [2.3, 1.0, 0.5]
            if accuracy is None:
                cause = "The loss is not finite (nan) at step 6. The last checkpoint stands."
                result = {"status": "failed", "step": 0, "cause": cause}
                losses = [2.3, 2.212761711395275e22]
            rows = [{"step": 2 * n, "train/loss": loss} for n, loss in enumerate(losses, 1)]
            write_run(root / "grid" / str(len(jobs)), rows=rows, **result)
            jobs.append({"optim.lr": rate, "model.width": width, "seed": seed})
    write_sweep(root / "grid", jobs)
    write_run(root / "more/alone", metrics={"accuracy": 1.0})
    write_run(root / "more/test", metrics={"accuracy": 1.0}, command="evaluate")
    return browse(
        [root / "more", root / "grid"],
        """
        const look = () => ({
          verdict: texts("#verdict p"), names: names(), notice: texts("#nothing span"),
          sections: texts("h2"), legend: texts("#curves .legend > span"), curves: charts("curves"),
        });
        seen.first = look();
        seen.settings = table("settings");
        seen.runs = table("runs");
        seen.sweep = charts("sweep");
        seen.problems = texts("#problems summary");
        seen.p = [[2, 2], [2, 9], [5, 3], [40, 50]].map(([n, m]) =>
          welch({ mean: 1, std: 0.3, n }, { mean: 1.2, std: 0.05, n: m }));

        seen.filtered = {};
        for (const filter of FILTERS) {
          const matching = runs.filter((run) => matches(run, filter));
          seen.filtered[filter] = matching.map((run) => run.label);
        }
        await enter("filter", "width=16");
        seen.narrow = look();
        await enter("filter", "seed=7");
        seen.nothing = look();
        $("#reset").click();

        $("#log").click();
        seen.log = charts("curves");
        $("#tick-all").click();
        for (const name of ["0", "10"]) click("#runs label", name);
        seen.two = look();

        location.hash = "filter=failed";
        await pause();
        seen.away = [$("#filter").value, $("#log").checked, names()];
        history.back();
        await new Promise((done) => addEventListener("hashchange", done));
        seen.back = { ...look(), controls: [$("#filter").value, $("#log").checked] };

        $("#reset").click();
        seen.groups = texts("#group option");
        await enter("group", "All runs");
        seen.all = look();
        """.replace("FILTERS", json.dumps(list(FILTERS))),
    )


FILTERS = {
    "seed=1": "0 3 6 9",
    "model.width=16": "0 1 2 6 7 8",
    "LR = 1e-1 seed=2,10": "1 2 4 5",
    "failed width=160": "9 10 11",
    "lr=0.": "",
    "11": "11",
}


def test_the_best_setting_has_the_best_mean_and_owns_up_to_its_failure(repeats):
    winner, score, warning, noise = repeats["first"]["verdict"]
    assert winner == "Best: optim.lr=0.1 model.width=16"
    assert score == "accuracy 0.91 ± 0.014 over 2 runs"
    assert warning == (
        "Its mean leaves out 1 failed, which may flatter it. "
        "The best with no failure is lr=0.1 width=160."
    )
    p = ttest_ind([0.90, 0.92], [0.99, 0.80, 0.85], equal_var=False).pvalue
    assert noise == (
        "Could be noise. It leads the same with width=160 (0.88 ± 0.098) by 0.03. "
        f"It is ahead in 1 of 2 shared repeats. Welch's t-test: p\xa0=\xa0{p:.2g}."
    )
    column = columns(repeats["settings"])
    assert column["eval/accuracy"] == ["0.91 ± 0.014", "0.88 ± 0.098", "0.51 ± 0.01", "–"]  # noqa: RUF001
    assert column["finished"] == ["2/3", "3/3", "3/3", "0/3"]
    assert column["note"][0] == "best; 1 failed; diverged in 1 run"


def test_the_t_test_is_scipys(repeats):
    sizes = (2, 2), (2, 9), (5, 3), (40, 50)
    expected = [
        ttest_ind_from_stats(1, 0.3, n, 1.2, 0.05, m, equal_var=False).pvalue for n, m in sizes
    ]
    assert repeats["p"] == pytest.approx(expected, rel=1e-3)


def test_repeats_are_spread_out_with_their_mean_and_failures_are_marked(repeats):
    assert list(repeats["sweep"]) == ["accuracy against optim.lr", "accuracy against model.width"]
    chart = repeats["sweep"]["accuracy against optim.lr"]
    means, runs, failed = chart["traces"]
    assert chart["xticks"] == ["0.1", "1"]
    assert means["y"] == pytest.approx([0.91, 0.88, 0.51])
    assert len(set(runs["x"] + failed["x"])) == 12
    assert sorted(map(round, failed["x"])) == [0, 1, 1, 1]


def test_a_failure_has_its_true_step_and_short_numbers(repeats):
    column = columns(repeats["runs"])
    assert (column["step"][2], column["train/loss"][2]) == ("6/100", "2.213e+22")
    assert repeats["problems"] == [
        "failed runs 2, 9, 10, 11The loss is not finite (nan) at step 6."
    ]


def test_a_diverged_run_leaves_the_chart_on_the_scale_that_the_box_says(repeats):
    linear = repeats["first"]["curves"]["train/loss"]
    log = repeats["log"]["train/loss"]
    assert (linear["scale"], log["scale"]) == ("linear", "log")
    assert 2.3 < linear["range"][1] < 3
    assert 2.3 < 10 ** log["range"][1] < 3
    assert linear["note"] == "Off the chart: runs 2, 9, 10, 11, as far as 2.2e+22."


def test_the_filter_matches_whole_values(repeats):
    assert {key: " ".join(names) for key, names in repeats["filtered"].items()} == FILTERS


def test_everything_follows_the_filter(repeats):
    narrow = repeats["narrow"]
    assert narrow["names"] == list("012678")
    assert sorted(lines(narrow["curves"]["train/loss"])) == [f"grid/{n}" for n in "012678"]
    assert narrow["verdict"][-1].startswith("Likely more than noise. It leads the same with lr=1 ")
    assert narrow["notice"] == ["Everything here is of 6 of the 12 runs."]
    assert repeats["nothing"]["notice"] == ["No run matches “seed=7”."]
    assert repeats["nothing"]["sections"] == []


def test_a_run_keeps_its_colour(repeats):
    many = lines(repeats["first"]["curves"]["train/loss"])
    assert many["grid/0"] == many["grid/1"] != many["grid/3"]
    assert len(repeats["first"]["legend"]) == len(set(many.values())) == 4
    for shown in ("two", "narrow"):
        assert lines(repeats[shown]["curves"]["train/loss"]).items() <= many.items()
    assert repeats["two"]["legend"] == ["lr=0.1 width=16", "lr=1 width=160"]


def test_the_controls_and_the_page_agree_after_back(repeats):
    assert repeats["away"] == ["failed", False, ["2", "9", "10", "11"]]
    assert repeats["back"]["controls"] == ["", True]
    assert repeats["back"]["legend"] == repeats["two"]["legend"]
    assert repeats["back"]["curves"]["train/loss"]["scale"] == "log"


def test_one_sweep_at_a_time(repeats):
    assert repeats["first"]["names"] == [str(n) for n in range(12)]
    assert [group.partition(":")[0] for group in repeats["groups"]] == [
        "Sweep grid",
        "Single runs",
        "Evaluations",
        "All runs",
    ]
    assert repeats["all"]["names"][-3:] == ["grid/11", "more/alone", "more/test"]
    assert repeats["all"]["verdict"][:4] == repeats["first"]["verdict"]
    assert "Results by setting" not in repeats["all"]["sections"]


@pytest.fixture(scope="module")
def rich(tmp_path_factory):
    """One run with phases, many metrics and samples, on a narrow screen."""
    root = tmp_path_factory.mktemp("report") / "rich"
    metrics = {"AP": 0.4} | {f"AR{n}": n / 100 for n in range(11)}
    metrics |= {f"AP/class {n}": (n * 7 % 80) / 100 for n in range(80)} | {"AP/tv/monitor": None}
    rows = [
        {"step": step, "train/critic": 1 / step, "train/grad_norm": None if step == 2 else step}
        | ({"train/generator": step / 4} if step % 2 else {})
        | {f"eval/{name}": value and value * step for name, value in metrics.items()}
        for step in (1, 2, 3, 4)
    ]
    write_run(root, rows=rows, metrics=metrics, objective={"metric": "AP", "mode": "max"})
    pictures = "samples/0.jpg", "eval/val/samples/0.png", "samples/step_00000002/fake/grid.png"
    for name in pictures:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (1288, 400)).save(root / name)
    for step in (2, 4):
        (root / f"samples/step_{step:08}").mkdir(exist_ok=True)
        (root / f"samples/step_{step:08}/story.txt").write_text(f"<b>at {step}")
    return browse(
        [root],
        """
        seen.runs = table("runs");
        seen.curves = Object.keys(charts("curves"));
        seen.overflow = document.documentElement.scrollWidth - innerWidth;
        $("#wide").click();
        const box = $("#runs").parentNode;
        const before = $("#runs td").getBoundingClientRect().left;
        box.scrollLeft = 300;
        seen.scrolled = [box.scrollLeft, $("#runs td").getBoundingClientRect().left - before];

        seen.orders = [];
        for (const order of ["", "lowest", "name"]) {
          await enter("order", order);
          seen.orders.push(charts("families")["AP/*"]);
        }

        seen.samples = [texts("#samples figure")];
        await enter("step", 0);
        seen.samples.push(texts("#samples figure"));
        $("#samples figure button").click();
        await pause();
        seen.opened = [$("#viewer").open, $("#viewer img").clientWidth];

        const target = $("#curves .nsewdrag");
        seen.swipeTaken = ["touchstart", "touchmove"].map((kind, n) => {
          const touches = [new Touch({ identifier: 1, target, clientX: 99, clientY: 99 + 50 * n })];
          const options = { touches, changedTouches: touches, bubbles: true, cancelable: true };
          return !target.dispatchEvent(new TouchEvent(kind, options));
        });
        """,
        width=500,  # Headless Chromium has no narrower window.
    )


def test_many_metrics_make_a_narrow_table_and_few_charts(rich):
    column = columns(rich["runs"])
    assert " ".join(column) == (
        "run status eval/AP step train/critic train/generator eval/AR0 eval/AR1 eval/AR2"
    )
    assert (column["train/critic"], column["train/generator"]) == (["0.25"], ["0.75"])
    assert rich["curves"][:3] == ["train/critic", "train/generator", "eval/AP"]
    assert len(rich["curves"]) == 8
    assert "train/grad_norm" in rich["curves"]


def test_only_the_table_scrolls_sideways_and_the_name_stays(rich):
    assert rich["overflow"] <= 0
    assert rich["scrolled"] == [300, 0]


def test_a_family_of_metrics_is_one_sortable_chart(rich):
    highest, lowest, by_name = rich["orders"]
    assert highest["traces"][0]["x"] == [n / 100 for n in reversed(range(80))]
    assert (highest["yticks"][0], lowest["yticks"][0]) == ("class 57", "class 0")
    assert by_name["yticks"] == [f"class {n}" for n in range(80)]
    assert highest["note"] == "1 more have no value."


def test_samples_follow_the_step_and_open_at_full_size(rich):
    picture = "fake/grid.png, step 2"
    final = ["samples/0.jpg", "eval/val/samples/0.png"]
    assert rich["samples"] == [
        [picture, "<b>at 4story.txt, step 4", *final],
        [picture, "<b>at 2story.txt, step 2", *final],
    ]
    assert rich["opened"] == [True, 1288]


def test_a_swipe_on_a_chart_is_left_to_scroll(rich):
    assert rich["swipeTaken"] == [False, False]


def test_users_text_stays_text(tmp_path):
    text = '</script><!--<script><a href="x"><i>$data ${x} %{y}</i></a> &amp; <img src=x> é数'
    tag = "<i>%{y}&lt;</i>"
    root = tmp_path / text.replace("/", "")
    keys = text, tag, "optim.weight_decay", "train.micro_batch_size"
    write_sweep(root, [dict.fromkeys(keys, tag), dict.fromkeys(keys, text)])
    for name in "01":
        rows = [{"step": step, text: step} for step in (1, 2)]
        slow = ONE_SLOW_RANK | {"hosts": [text] * 3}
        write_run(root / name, rows=rows, status="failed", cause=text, metrics={text: 1}, **slow)
    seen = browse(
        [root],
        """
        seen.title = $("#title").textContent;
        seen.runs = table("runs");
        Object.assign(seen, { sweep: charts("sweep"), time: charts("time") });
        seen.hover = await hover($("#curves .plot"), 2);
        seen.markup = all("a[href], a[*|href], i, img[src], [style*=italic]").length;
        """,
        width=500,
    )
    assert (seen["title"], seen["markup"]) == (root.name, 0)
    assert seen["runs"][0][3] == seen["runs"][2][3] == text
    assert tag in seen["sweep"][f"{text} against {text}"]["xticks"]
    assert seen["time"]["Each rank of run 0"]["xticks"][0] == "0"  # The name is too long.
    # Four swept keys, each on a line that is short enough for Plotly to show it.
    assert (seen["hover"][0], seen["hover"][2]) == ("run 0", f"{tag}={tag}")
    assert len(seen["hover"]) == 6


def test_one_run_that_has_not_started(tmp_path):
    (tmp_path / "run/slurm").mkdir(parents=True)
    (tmp_path / "run/config.yaml").touch()
    seen = browse([tmp_path / "run"], "seen.runs = table('runs'); seen.open = texts('h2');")
    assert seen["runs"] == [["run", "status"], ["run", "waiting"]]
    assert seen["open"] == ["Result", "What went wrong", "Runs"]


def test_the_test_scores_and_the_epoch_are_shown_and_rank_nothing(tmp_path):
    write_sweep(tmp_path, [{"optim.lr": rate, "seed": seed} for rate in (1, 2) for seed in (0, 1)])
    for job, (score, tested) in enumerate([(0.5, 0.9), (0.5, 0.9), (0.7, 0.2), (0.7, 0.4)]):
        rows = [{"step": step, "epoch": step // 20, "train/loss": 1 / step} for step in (10, 40)]
        scores = {"metrics": {"accuracy": score}, "test_metrics": {"accuracy": tested}}
        write_run(tmp_path / str(job), {"seed": job % 2}, rows, **scores)
    seen = browse(
        [tmp_path],
        """
        seen.runs = table("runs");
        seen.settings = table("settings");
        seen.verdict = texts("#verdict p");
        seen.charts = charts("curves");
        """,
    )
    assert columns(seen["runs"])["epoch"] == ["2"] * 4
    assert columns(seen["settings"])["test/accuracy"] == ["0.3 ± 0.14", "0.9 ± 0"]
    assert seen["verdict"][0] == "Best: optim.lr=2"
    assert "Test: accuracy 0.3 ± 0.14" in seen["verdict"]
    assert list(seen["charts"]) == ["train/loss"]


TRACE = 'In your code:\n  File "/home/me/mine/first.py", line 7, in loss\n    return 1 / 0'
HOST = "gpu-node-0017.long-name.cluster.example.org"


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A sweep with odd values, a seed that diverged, failures and stopped jobs, on a phone."""
    root = tmp_path_factory.mktemp("report") / "a_sweep_with_a_very_long_name_indeed"
    done = {"metrics": {"accuracy": 0.9}, **ONE_SLOW_RANK, "hosts": [HOST] * 3}
    stopped = {"status": "stopped", "step": 10, "metrics": {"accuracy": 0.99}}
    stopped["rungs"] = {"3": {"accuracy": 0.4}, "10": stopped["metrics"]}
    stopped["starts"] = [*starts(0), starts(3)[0] | {"cause": "stopped"}]
    raised = "raised ZeroDivisionError: division by zero"
    jobs = [
        (0.99995, 0.02, done),
        (0.99995, 0.03, done | {"metrics": {"accuracy": 0.92}}),
        (0.5, 0.02, done | {"metrics": {"accuracy": 0.91}}),
        (0.5, 9000, done | {"metrics": {"accuracy": 0.1}}),
        (0.1, 0.5, stopped),
        (0.1, 0.5, stopped),
        (1e30, 1, {"status": "failed", "cause": f"rank 0 on n1 (pid 7) {raised}\n{TRACE}"}),
        (
            1e30,
            1,
            {"status": "failed", "cause": f"rank 1 on {HOST} (pid 81, last step 3) {raised}"},
        ),
    ]
    for number, (_, last, result) in enumerate(jobs):
        rows = [{"step": 2, "train/loss": 2.3}, {"step": 4, "train/loss": last}]
        write_run(root / str(number), rows=rows, **result)
    write_sweep(root, [{"optim.lr": job[0], "seed": n % 2} for n, job in enumerate(jobs)])
    steps = """
        seen.verdict = texts("#verdict p");
        seen.settings = table("settings");
        seen.problems = texts("#problems summary");
        seen.causes = texts("#problems details").join();
        seen.rungs = charts("curves")["eval/accuracy"].traces[0];
        seen.found = runs.filter((run) => matches(run, "lr=1e30")).map((run) => run.label);
        seen.overflow = document.documentElement.scrollWidth - innerWidth;
        await enter("filter", "lr=0.99995");
        $("#log").click();
        await pause();
        seen.ticks = charts("curves")["train/loss"].yticks;
    """
    return browse([root], steps, width=390)


def test_swept_values_are_shown_and_found_as_given(awkward):
    assert awkward["verdict"][0] == "Best: optim.lr=0.99995"
    assert "0.99995" in columns(awkward["settings"])["optim.lr"]
    assert awkward["found"] == ["6", "7"]


def test_a_diverged_seed_and_an_early_score_do_not_pass_for_results(awkward):
    column = columns(awkward["settings"])
    assert column["optim.lr"][:3] == ["0.99995", "0.5", "0.1"]
    assert column["note"][1:3] == ["diverged in 1 run", "stopped"]
    assert column["eval/accuracy"][2].endswith("at step 10")


def test_rungs_are_points_on_a_curve_and_no_restarts(awkward):
    assert (awkward["rungs"]["x"], awkward["rungs"]["y"]) == ([3, 10], [0.4, 0.99])
    assert not any("restart" in summary for summary in awkward["problems"])


def test_one_cause_is_one_problem_with_the_users_frames(awkward):
    assert sum("failed" in summary for summary in awkward["problems"]) == 1
    assert TRACE in awkward["causes"]


def test_a_phone_shows_it_all_and_a_logarithmic_axis_has_whole_values(awkward):
    assert awkward["overflow"] <= 0
    values = list(map(float, awkward["ticks"]))
    assert len(values) > 2 and values == sorted(set(values))
