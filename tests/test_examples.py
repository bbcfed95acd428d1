"""Each file in examples/ against a plain loop in one process, on the same batches.

The loops share the examples' networks and datasets, and none of their training code.
The last tests run what docs/training.md shows.
"""

import copy
import math
import re
import runpy
import shlex
import textwrap

import pytest
import torch
import torch.nn.functional as F
from inprocess import batches_of
from PIL import Image
from safetensors.torch import load_file
from torch.optim import AdamW, Muon
from torch.optim.lr_scheduler import LambdaLR

import muster
from muster.engine import Task
from muster.engine.parts.seeds import seed_all
from muster.tasks.digits import Pictures, SmallCNN
from support import ROOT, Process, lines, local, result

EXAMPLES = ROOT / "examples"
PAGE = (ROOT / "docs" / "training.md").read_text()
STEPS = 12
BATCH = 51  # two ranks get uneven shares
SHORT = (
    f"train.max_steps={STEPS}",
    f"train.batch_size={BATCH}",
    "train.log_every=1",
    "train.checkpoint_every=3",
    "schedule=linear",
    "schedule.warmup_steps=0",
    "schedule.final_ratio=0",
    "+optim.eps=1e-5",  # Adam would blow up the rounding error of a gradient that is all but zero.
)

MORTAL = """
import os
import signal

from {module} import {name} as Example


class Mortal(Example):
    def after_step(self, model, step):
        super().after_step(model, step)
        if step.number == 8 and os.environ.get("VICTIM") == os.environ["RANK"]:
            os.kill(os.getpid(), signal.SIGKILL)
"""


def train(folder, example, *overrides, **options):
    where = "--config-dir", EXAMPLES, f"hydra.run.dir={folder}"
    return Process(ROOT / "train.py", *where, f"task={example}", *overrides, **options)


def names_in(example):
    return runpy.run_path(str(EXAMPLES / f"{example}.py"))


def batches(data):
    sampler = batches_of(Task(), data, batch_size=BATCH, max_steps=STEPS)
    return [sampler.fetch(done).micro_batches[0].data for done in range(STEPS)]


def initial(network, **sizes):
    seed_all(0, "model")
    return network(**sizes)


def decaying(*optimizers):
    return [LambdaLR(optimizer, lambda done: 1 - done / STEPS) for optimizer in optimizers]


def plain_muon():
    model = initial(names_in("muon")["MLP"], width=64, depth=2)
    named = dict(model.named_parameters())
    muon = Muon([named.pop("3.weight"), named.pop("5.weight")], lr=0.02)
    adamw = AdamW(named.values(), lr=5e-3, eps=1e-5)
    schedulers = decaying(muon, adamw)
    losses = []
    for pictures, labels in batches(Pictures(held_out=False, augment=True)):
        model.zero_grad()
        loss = F.cross_entropy(model(pictures), labels)
        loss.backward()
        for stepped in (muon, adamw, *schedulers):
            stepped.step()
        losses.append(loss.item())
    return model.state_dict(), {"train/loss": losses}


def plain_gan():
    names = names_in("gan")
    model = initial(names["Networks"], width=128)
    options = {"betas": (0.5, 0.999), "eps": 1e-5}
    critic = AdamW(model.critic.parameters(), **options)
    generator = AdamW(model.generator.parameters(), **options)
    logged = {"train/critic": [], "train/generator": []}
    real = torch.ones(BATCH, 1)
    entropy = F.binary_cross_entropy_with_logits
    data = names["PicturesAndNoise"](held_out=False)
    for number, (pictures, labels, noise) in enumerate(batches(data), 1):
        critic.param_groups[0]["lr"] = 3e-3 * (1 - (number - 1) / STEPS)
        generator.param_groups[0]["lr"] = 1e-3 * (1 - (number - 1) / STEPS)
        drawn = model.draw(noise, labels)
        model.zero_grad()
        loss = entropy(model.judge(pictures, labels), real)
        loss += entropy(model.judge(drawn.detach(), labels), 1 - real)
        loss.backward()
        critic.step()
        logged["train/critic"].append(loss.item())
        if number % 2 == 0:
            loss = entropy(model.judge(drawn, labels), real)
            loss.backward()
            generator.step()
            logged["train/generator"].append(loss.item())
    return model.state_dict(), logged


def plain_dino():
    names = names_in("dino")
    student = initial(names["Network"], width=128, prototypes=128)
    teacher = copy.deepcopy(student)
    centre = torch.zeros(128)
    vectors = [p for p in student.parameters() if p.ndim < 2]
    matrices = [p for p in student.parameters() if p.ndim == 2]
    groups = [{"params": vectors, "weight_decay": 0}, {"params": matrices}]
    adamw = AdamW(groups, lr=3e-3, eps=1e-5)
    [scheduler] = decaying(adamw)
    logged = {"train/loss": [], "train/weight_decay": []}
    for done, (views, _) in enumerate(batches(names["Views"](held_out=False))):
        rise = math.sin(math.pi / 2 * done / STEPS) ** 2
        groups[1]["weight_decay"] = 0.04 + 0.36 * rise
        with torch.no_grad():
            seen = [teacher(view) for view in views.unbind(1)]
        targets = [((one - centre) / (0.04 + 0.03 * rise)).softmax(1) for one in seen]
        loss = F.cross_entropy(student(views[:, 0]) / 0.1, targets[1]) / 2
        loss += F.cross_entropy(student(views[:, 1]) / 0.1, targets[0]) / 2
        student.zero_grad()
        loss.backward()
        for parameter in student.parameters():
            parameter.grad *= min(1, 0.3 / (parameter.grad.norm() + 1e-6))
        adamw.step()
        scheduler.step()
        momentum = 0.99 + 0.01 * rise
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.data = momentum * slow.data + (1 - momentum) * fast.data
        centre = 0.9 * centre + 0.1 * torch.cat(seen).mean(0)
        logged["train/loss"].append(loss.item())
        logged["train/weight_decay"].append(groups[1]["weight_decay"])
    state = student.state_dict(prefix="student.") | teacher.state_dict(prefix="teacher.")
    return state | {"centre": centre}, logged


def plain_sam():
    model = initial(SmallCNN)
    adamw = AdamW(model.parameters(), lr=5e-3, eps=1e-5)
    [scheduler] = decaying(adamw)
    losses = []
    for pictures, labels in batches(Pictures(held_out=False, augment=True)):
        gradients = torch.autograd.grad(
            F.cross_entropy(model(pictures), labels), model.parameters()
        )
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
        higher = {
            name: parameter + 0.05 * gradient / norm
            for (name, parameter), gradient in zip(model.named_parameters(), gradients, strict=True)
        }
        loss = F.cross_entropy(torch.func.functional_call(model, higher, pictures), labels)
        model.zero_grad()
        loss.backward()
        adamw.step()
        scheduler.step()
        losses.append(loss.item())
    return model.state_dict(), {"train/loss": losses}


# The task's class, the plain loop, further overrides, and the error that rounding may cause.
CASES = {
    "muon": ("muon.MuonDigits", plain_muon, [], 1e-2),  # Muon orthogonalizes in bf16.
    "gan": ("gan.GAN", plain_gan, ["task.critic_steps=2"], 1e-5),
    "dino": ("dino.DINO", plain_dino, [], 1e-5),
    "sam": ("muster.tasks.digits.Digits", plain_sam, [], 1e-5),
}


def assert_equals_plain_loop(run, example):
    _, loop, _, tolerance = CASES[example]
    state, logged = loop()
    found = load_file(run / "model.safetensors")
    assert found.keys() == state.keys()
    for name, value in state.items():
        assert (found[name] - value).norm() < tolerance * value.norm(), name
    rows = lines(run / "metrics.jsonl")
    for name, values in logged.items():
        assert [row[name] for row in rows if name in row] == pytest.approx(values, rel=tolerance)


def test_every_example_has_a_plain_loop():
    assert {file.stem for file in EXAMPLES.glob("*.py")} == {*CASES, "finetune", "circle"}


def test_the_circle_equals_a_plain_loop_that_draws_the_same_dropout(tmp_path):
    train(tmp_path, "circle", *SHORT).ok()
    names = names_in("circle")
    model = initial(names["network"], width=32)
    adamw = AdamW(model.parameters(), lr=0.01, eps=1e-5)
    [scheduler] = decaying(adamw)
    seed_all(0, "data")
    for done, (places, labels) in enumerate(batches(names["points"](2000))):
        seed_all(0, "forward", done, 0)
        model.zero_grad()
        F.cross_entropy(model(places), labels).backward()
        adamw.step()
        scheduler.step()
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))


@pytest.mark.parametrize("example", CASES)
def test_one_rank_equals_a_plain_loop(tmp_path, example):
    train(tmp_path, example, *SHORT, *CASES[example][2]).ok()
    assert_equals_plain_loop(tmp_path, example)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("example", CASES)
def test_two_ranks_equal_it_across_a_kill(tmp_path, example, strategy):
    task, _, overrides, _ = CASES[example]
    module, _, name = task.rpartition(".")
    (tmp_path / "mortal.py").write_text(MORTAL.format(module=module, name=name))
    run = tmp_path / "run"
    options = *SHORT, *overrides, *local(2), "task._target_=mortal.Mortal"
    options = *options, "train.micro_batch_size=16", f"train.strategy={strategy}"
    env = {"PYTHONPATH": f"{ROOT}:{tmp_path}"}
    assert train(run, example, *options, env=env | {"VICTIM": 1}).wait().code == 1
    train(run, example, *options, env=env).ok()
    assert 0 < result(run)["starts"][-1]["step"] < 8
    assert_equals_plain_loop(run, example)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "least"),
    [
        ("muon", {"accuracy": 0.96}),
        ("gan", {"accuracy": 0.8, "variety": 0.25}),
        ("dino", {"accuracy": 0.75}),  # Untrained, it has less than 0.6.
    ],
)
def test_it_learns(tmp_path, example, least):
    train(tmp_path, example).ok()
    metrics = result(tmp_path)["metrics"]
    assert all(metrics[name] > value for name, value in least.items()), metrics
    if example == "gan":
        with Image.open(max(tmp_path.glob("samples/step_*/digits.png"))) as sheet:
            assert sheet.size == (98, 98)


def shown(language, first_line=""):
    """The page's blocks of code that start so."""
    return re.findall(rf"```{language}\n({first_line}.*?)```", PAGE, re.S)


def test_the_page_quotes_the_examples_as_they_are():
    quotes = [block.split("\n", 1) for block in shown("python", "# examples/")]
    assert quotes
    for title, code in quotes:
        assert textwrap.indent(code, "    ") in (ROOT / title[2:]).read_text()


def run_shown(folder, word, *overrides):
    """Runs the command that has `word`, beside the files that the page shows. Gives its rows."""
    for block in shown("(?:python|yaml)", "# mine/"):
        title, text = block.split("\n", 1)
        file = folder / title[2:]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    [command] = [line for block in shown("sh") for line in block.splitlines() if word in line]
    words = *shlex.split(command)[2:], "train.log_every=1", *overrides
    Process(ROOT / "train.py", *words, "hydra.run.dir=run", cwd=folder).ok()
    return lines(folder / "run" / "metrics.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("word", "rates"),
    [
        ("schedule=wsd", {10: 2.5e-3, 41: 5e-3, 46: 2.5e-3}),
        ("OneCycleLR", {1: 0.02 / 25, 15: 0.02}),
        ("warm_then_drop", {1: 5e-4, 11: 5e-3, 40: 5e-3, 41: 5e-4}),
    ],
)
def test_the_schedules_of_the_page(tmp_path, word, rates):
    rows = run_shown(tmp_path, word, "train.max_steps=50")
    assert {step: rows[step - 1]["train/lr"] for step in rates} == pytest.approx(rates)


@pytest.mark.slow
def test_the_rate_falls_on_a_plateau(tmp_path):
    rows = run_shown(
        tmp_path, "ReduceLROnPlateau", "train.max_steps=50", "objective.metric=samples"
    )
    assert [row["train/lr"] for row in rows] == pytest.approx([5e-3] * 40 + [5e-4] * 10)


@pytest.mark.slow
def test_the_thawing_of_the_page(tmp_path):
    saving = "train.max_steps=101", "train.checkpoint_every=50", "train.keep_checkpoints=9"
    run_shown(tmp_path, "Thawing", *saving)
    first = [
        muster.load(path)[0].weight for path in sorted(tmp_path.glob("run/checkpoints/step_*"))
    ]
    assert first[0].equal(first[1])
    assert not first[1].equal(first[2])


@pytest.mark.slow
def test_the_logging_of_the_page(tmp_path):
    [row] = run_shown(tmp_path, "Thawing", "train.max_steps=1")
    assert row["train/first_layer_norm"] > 0
    samples = tmp_path / "run" / "samples" / "step_00000001"
    assert f"{row['eval/accuracy']:.1%}" in (samples / "verdict.txt").read_text()
    with Image.open(samples / "filters.png") as sheet:
        assert sheet.size == (18, 18)


@pytest.mark.slow
def test_the_two_counts_of_the_page(tmp_path):
    split = *local(2), "train.micro_batch_size=5"
    [row] = run_shown(
        tmp_path, "TwoCounts", "train.max_steps=1", f"train.batch_size={BATCH}", *split
    )
    pictures, labels = batches(Pictures(held_out=False, augment=True))[0]
    losses = F.cross_entropy(initial(SmallCNN)(pictures), labels, reduction="none")
    expected = losses[labels == 0].mean() + losses[labels != 0].mean()
    assert row["train/loss"] == pytest.approx(expected.item())


@pytest.mark.slow
def test_a_step_of_ones_own_passes_the_check():
    Process("muster", "check", "--config-dir", EXAMPLES, "task=sam").ok()


def write_fine_tuning_inputs(tmp_path, family):
    """A tiny model and pictures of two colours. Returns the overrides that name them."""
    import transformers

    sizes = {
        "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        "ViT": {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2},
    }
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**sizes[family])
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained(tmp_path / "m")
    transformers.ViTImageProcessorPil().save_pretrained(tmp_path / "m")
    for split, counts in {"train": (30, 2), "val": (3, 3), "test": (4, 4)}.items():
        for colour, count in zip(("red", "blue"), counts, strict=True):
            (folder := tmp_path / "data" / split / colour).mkdir(parents=True)
            for number in range(count):
                Image.new("RGB", (40 + number, 50), colour).save(folder / f"{number}.png")
    return f"data.folder={tmp_path}/data", f"model.name={tmp_path}/m", "task.sizes=[32,48]"


@pytest.mark.slow
def test_fine_tuning_equals_a_plain_loop(tmp_path):
    keys = write_fine_tuning_inputs(tmp_path, "ViT")
    keys += "train.batch_size=8", "train.epochs=2", "train.log_every=1", "schedule=constant"
    train(tmp_path / "run", "finetune", *keys, "+optim.eps=1e-5", *local(2)).ok()

    names = names_in("finetune")
    task = names["FineTuning"](f"{tmp_path}/data", [32, 48], 0.75)
    steps = batches_of(task, task.train_data(), batch_size=8, epochs=2)
    model = names["classifier"](f"{tmp_path}/m", ["blue", "red"]).train()
    groups = []
    for name, parameter in model.named_parameters():
        layer = re.search(r"layers?\.(\d)", name)
        depth = int(layer[1]) + 1 if layer else 0 if "embeddings" in name else 3
        decay = 0.05 * (parameter.ndim > 1)
        groups.append(
            {"params": parameter, "lr": 5e-4 * 0.75 ** (3 - depth), "weight_decay": decay}
        )
    optimizer = AdamW(groups, eps=1e-5)
    schedule = LambdaLR(optimizer, lambda done: min((done + 1) / 4, 1))
    losses = []
    for done in range(8):
        pictures, labels = steps.fetch(done).micro_batches[0].data
        assert pictures.shape[-1] == (32 if done < 4 else 48)
        logits = model(pictures / 127.5 - 1, interpolate_pos_encoding=True).logits
        loss = F.cross_entropy(logits, labels, label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    logged = [line["train/loss"] for line in lines(tmp_path / "run" / "metrics.jsonl")]
    assert logged == pytest.approx(losses, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["ResNet", "ViT"])
def test_fine_tuning_learns_a_rare_class_and_tests_the_best_weights(tmp_path, family):
    run = tmp_path / "run"
    keys = write_fine_tuning_inputs(tmp_path, family)
    keys += "train.batch_size=8", "train.epochs=8", "optim.lr=0.01", "train.workers=1"
    train(run, "finetune", *keys, *local(2)).ok()
    evaluated = [line for line in lines(run / "metrics.jsonl") if "eval/accuracy" in line]
    assert [line["epoch"] for line in evaluated] == list(range(8))
    best = max(evaluated, key=lambda line: line["eval/balanced_accuracy"])
    assert result(run)["test_step"] == best["step"]
    assert result(run)["test_metrics"] == {"balanced_accuracy": 1, "accuracy": 1}
    assert len(lines(run / "test" / "predictions.jsonl")) == 8
