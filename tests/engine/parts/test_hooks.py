"""Step hooks, phases, what they log, and `muster.load`."""

import random

import pytest
import torch
from engine.steps import assert_equals, kill_and_continue, run, run_with_a_stop
from engine.toys import column, slow, tensors
from PIL import Image
from tasks.recipes import AddsGroup, Adversarial, Regression, Thawed, Trunk, batches, pairs
from torch.nn.utils import get_total_norm

import muster
import support
from muster.engine import InputError, Phase
from muster.tasks.digits import SmallCNN
from support import lines

CLIP = "train.clip_grad=0.3"
NORM = "train/grad_norm"


@pytest.mark.parametrize("at", [3, 5])
@pytest.mark.parametrize("task", [Thawed, AddsGroup])
@pytest.mark.parametrize("way", ["seed=0", "train.exact=true"])
def test_what_hooks_change_holds_across_a_stop(tmp_path, monkeypatch, task, way, at):
    run_with_a_stop(tmp_path, monkeypatch, task, way, at=at)
    assert_equals(tmp_path, task().plain())


@pytest.mark.parametrize("way", ["seed=0", "train.micro_batch_size=3", "train.exact=true"])
def test_phases_run_in_order_on_their_own_parameters(tmp_path, monkeypatch, way):
    run_with_a_stop(tmp_path, monkeypatch, Adversarial, CLIP, way)
    assert_equals(tmp_path, Adversarial().plain(clip=0.3))
    first, second, *_ = lines(tmp_path / "metrics.jsonl")
    assert first.keys() == {"step", "epoch", "train/critic", "train/lr", "train/grad_norm"}
    assert second.keys() - first.keys() == {"train/generator", "train/grad_norm/generator"}


@pytest.mark.parametrize(
    ("task", "strategy"),
    [(Adversarial, "ddp"), slow(Adversarial, "fsdp"), slow(Thawed, "ddp"), slow(Thawed, "fsdp")],
)
def test_on_several_ranks_across_a_kill(tmp_path, task, strategy):
    kill_and_continue(tmp_path, 3, 2, task.__name__, f"train.strategy={strategy}")
    assert_equals(tmp_path, task().plain())


@pytest.mark.parametrize("task", [Thawed, Adversarial])
def test_fp16_groups_and_an_average_resume_to_the_same_bits(tmp_path, monkeypatch, task):
    options = "task.double=false", "train.precision=fp16", "train.ema=0.5", CLIP
    options += ("train.groups=[{match: '*.0.weight', lr: 0.0}]",)
    whole = run(tmp_path / "whole", task, *options)
    cut = run_with_a_stop(tmp_path / "cut", monkeypatch, task, *options)
    assert support.weights(cut) == support.weights(whole)
    initial = run(tmp_path / "initial", task, *options, "train.max_steps=1", "optim.lr=0")
    unmoved = [name for name, value in tensors(initial).items() if value.equal(tensors(cut)[name])]
    assert unmoved == [name for name in tensors(cut) if name.endswith(".0.weight")]


def test_an_early_checkpoint_keeps_the_weights_that_were_frozen_then(tmp_path):
    run(tmp_path, Thawed, "train.max_steps=2", "train.keep_checkpoints=9")
    early = {name: value.clone() for name, value in tensors(tmp_path).items()}
    run(tmp_path, Thawed, "train.keep_checkpoints=9")
    loaded = muster.load(tmp_path / "checkpoints" / "step_00000002")
    torch.testing.assert_close(dict(loaded.state_dict()), early, atol=0, rtol=0)


def test_the_order_of_hooks_and_what_they_see(tmp_path):
    seen = []

    class Watching(Regression):
        def before_step(self, model, step):
            seen.append(("before", step.number, step.total, torch.is_grad_enabled()))

        def before_update(self, model, step):
            seen.append(
                ("update", get_total_norm([p.grad for p in model.head.parameters()]).item())
            )

        def after_step(self, model, step):
            seen.append(("after", step.number))

        def after_evaluation(self, model, step, metrics):
            seen.append(("evaluated", step.number, list(metrics), model.training))

    # The first step overflows, and lowers fp16's scale.
    still = "train.max_steps=2", "task.double=false", "optim.lr=0"
    run(tmp_path, Watching, *still, "train.precision=fp16")
    full = run(tmp_path / "fp32", Regression, *still)
    assert seen[3:] == [
        ("before", 2, 2, False),
        ("update", pytest.approx(column(full, NORM)[1], rel=0.01)),
        ("after", 2),
        ("evaluated", 2, ["size"], False),
    ]


@pytest.mark.parametrize("clip", ["null", "0.01"])
def test_the_gradients_norm_is_logged_before_clipping(tmp_path, clip):
    run(tmp_path, Regression, f"train.clip_grad={clip}")
    model = Regression().build_model(Trunk)
    _, x, y = next(batches())
    (model(x) - y).square().sum().div(10).backward()
    norm = get_total_norm([p.grad for p in model.head.parameters()])
    assert column(tmp_path, NORM)[0] == pytest.approx(norm.item())
    still = f"train.clip_grad={clip}", "task.double=false", "optim.lr=0"
    half = column(run(tmp_path / "half", Regression, *still, "train.precision=fp16"), NORM)
    full = column(run(tmp_path / "full", Regression, *still), NORM)
    assert half[0] is None  # It overflowed.
    assert half[-1] == pytest.approx(full[-1], rel=0.01)


def test_numbers_text_and_pictures(tmp_path, caplog):
    class Logging(Regression):
        def loss(self, model, batch):
            total, count = super().loss(model, batch)
            return total, count, {"loss": total * 2, "grad_norm": total * 0}

        def after_step(self, model, step):
            step.log("twice", torch.tensor(2 * step.number))
            step.log("lr", 7)

        def after_evaluation(self, model, step, metrics):
            step.log("again", metrics["size"])
            step.log("../../text", "<b>zwölf</b>")
            step.log("fakes/grid", torch.linspace(-1, 1, 5 * 6).view(5, 1, 2, 3))
            step.log("photo", Image.new("CMYK", (4, 2)))

    run(tmp_path, Logging, "train.log_every=2")
    assert column(tmp_path, "train/twice") == [4, 6, 8, 12, 16]
    assert column(tmp_path, "train/again") == column(tmp_path, "eval/size")
    assert column(tmp_path, "train/loss_term") == pytest.approx([2 * x for x in column(tmp_path)])
    assert (column(tmp_path, "train/lr")[0], column(tmp_path, "train/lr_logged")[0]) == (0.05, 7)
    assert caplog.text.count("is taken") == 3
    samples = tmp_path / "samples" / "step_00000003"
    assert (samples / "_." / "_." / "text.txt").read_text("utf-8") == "<b>zwölf</b>"
    grid = Image.open(samples / "fakes" / "grid.png")
    assert (grid.size, grid.getpixel((0, 0)), grid.getpixel((7, 5))) == ((13, 6), 0, 255)
    assert grid.getpixel((3, 0)) == grid.getpixel((0, 2)) == 255  # the gaps
    assert Image.open(samples / "photo.png").size == (4, 2)


def with_phases(build):
    class Built(Regression):
        def build_phases(self, model, make):
            return build(self, model, make)

    return Built


def twice(task, model, make):
    optimizer = make(model.parameters())
    return [Phase(name, task.loss, [optimizer]) for name in "ab"]


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda task, model, make: [], "its own name"),
        (lambda task, model, make: [make(model.parameters())], "list of muster.engine.Phase"),
        (lambda task, model, make: [Phase("a", task.loss, [])], "needs an optimizer"),
        (
            lambda task, model, make: [Phase("a", task.loss, [make(Trunk().head.parameters())])],
            "not in the model",
        ),
        (twice, "fp16 cannot step one optimizer in two phases"),
    ],
)
def test_a_mistake_in_phases_is_named(tmp_path, build, words):
    with pytest.raises(InputError, match=words):
        run(tmp_path, with_phases(build), "task.double=false", "train.precision=fp16")


def test_load_gives_the_evaluated_model_and_leaves_the_caller_alone(tmp_path):
    run(tmp_path, "Regression", "train.ema=0.5")
    states = random.getstate(), torch.get_rng_state()
    for path in (tmp_path, tmp_path / "checkpoints" / "step_00000008"):
        model = muster.load(path)
        assert not model.training and not torch.distributed.is_initialized()
        size = model(pairs().tensors[0]).square().sum().item()
        assert size == pytest.approx(column(tmp_path, "eval/size")[-1])
    assert random.getstate() == states[0] and torch.get_rng_state().equal(states[1])


def test_load_takes_another_trainers_file(tmp_path):
    digits = SmallCNN(width=8)
    state = {f"net.{name}": value for name, value in digits.state_dict().items()}
    torch.save({"state_dict": state, "epoch": 3}, tmp_path / "it's.ckpt")
    for how in ({"model": SmallCNN(width=8)}, {}):
        loaded = muster.load(tmp_path / "it's.ckpt", "model.width=8", **how)
        torch.testing.assert_close(loaded.state_dict(), digits.state_dict())
    with pytest.raises(InputError, match="does not fit"):
        muster.load(tmp_path / "it's.ckpt")


def test_the_entry_that_a_run_began_from_is_not_asked_of_its_own_weights(tmp_path):
    states = {name: dict(Trunk().double().state_dict()) for name in ("student", "teacher")}
    torch.save(states, tmp_path / "dino.pth")
    start = f"train.init_from={tmp_path / 'dino.pth'}"
    with pytest.raises(InputError, match="weights_entry=teacher"):
        run(tmp_path / "run", "Regression", start)
    loaded = muster.load(run(tmp_path / "run", "Regression", start, "weights_entry=teacher"))
    assert loaded.trunk[0].weight.equal(states["teacher"]["trunk.0.weight"])


@pytest.mark.slow
def test_muon_and_clipping_by_parameter_see_whole_tensors_under_fsdp(tmp_path):
    kill_and_continue(tmp_path / "run", 2, 3, "ClipsEach", "train.strategy=fsdp")
    alone = run(tmp_path / "alone", "ClipsEach")
    norms = column(tmp_path / "run", "train/last_norm")
    assert norms == pytest.approx(column(alone, "train/last_norm"), rel=0.02)  # Muon uses bf16.
    torch.testing.assert_close(tensors(tmp_path / "run"), tensors(alone), atol=5e-3, rtol=0)
