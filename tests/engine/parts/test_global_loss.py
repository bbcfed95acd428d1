"""gather_features: a loss over the global batch equals a plain loop on the whole batch."""

import weakref

import pytest
import torch
from engine.steps import assert_equals, command, kill_and_continue, run, run_with_a_stop
from engine.toys import assert_identical, column, tensors
from tasks.recipes import Adversarial, Contrastive, Towers, batches

from muster.engine import InputError
from muster.engine.parts.seeds import seed_all

MICRO, EXACT, FSDP = "train.micro_batch_size=3", "train.exact=true", "train.strategy=fsdp"


@pytest.mark.parametrize(
    "overrides", [(), (MICRO,), (EXACT,), (MICRO, "train.activation_checkpointing=true")]
)
def test_on_one_rank(tmp_path, monkeypatch, overrides):
    run_with_a_stop(tmp_path, monkeypatch, "Contrastive", "train.clip_grad=1", *overrides)
    assert_equals(tmp_path, Contrastive().plain(clip=1))
    assert len(set(column(tmp_path, "train/temperature"))) > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "then", "overrides"),
    [(3, 2, (MICRO,)), (2, 3, ()), (3, 2, (FSDP, MICRO)), (2, 3, (FSDP,))],
)
def test_with_ragged_and_empty_shares(tmp_path, ranks, then, overrides):
    process = kill_and_continue(
        tmp_path, ranks, then, "Contrastive", "train.clip_grad=1", *overrides
    )
    assert "Warning" not in process.stderr
    assert_equals(tmp_path, Contrastive().plain(clip=1))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_exact_mode_gives_the_same_bits_with_dropout_and_batch_norm(tmp_path, precision):
    options = EXACT, "task.double=false", f"train.precision={precision}"
    run(tmp_path / "alone", "Contrastive", *options, "model.rough=true")
    kill_and_continue(tmp_path / "run", 3, 2, "Contrastive", *options, "+model.rough=true")
    assert_identical(tmp_path / "run", tmp_path / "alone")


def test_a_repeated_pass_has_the_same_dropout_and_counts_once_in_batch_norm(tmp_path):
    run(
        tmp_path, "Contrastive", "model.rough=true", "train.micro_batch_size=5", "train.max_steps=1"
    )
    task = Contrastive()
    model = task.build_model(lambda: Towers(rough=True))
    _, x, y = next(batches())
    parts = []
    for start in (0, 5):
        seed_all(0, "features", 0, start)
        rows = torch.arange(start, start + 5)
        parts.append(task.gather_features(model, (x[rows], y[rows])))
    features = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    task.loss(model, None, features, torch.arange(10))[0].backward()
    torch.optim.SGD(model.parameters(), 0.05).step()
    with torch.no_grad():
        task.follow(model, features["slow"])
    assert_equals(tmp_path, model)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_stays_near(tmp_path, precision):
    run(tmp_path, "Contrastive", MICRO, "task.double=false", f"train.precision={precision}")
    full = run(tmp_path / "fp32", "Contrastive", "task.double=false")
    assert column(tmp_path)[:2] == pytest.approx(column(full)[:2], rel=0.1)
    assert all(tensor.isfinite().all() for tensor in tensors(tmp_path).values())


@pytest.mark.parametrize(("overrides", "passes"), [((), 1), (("train.micro_batch_size=2",), 9)])
def test_one_graph_lives_at_a_time_and_the_last_is_not_made_twice(tmp_path, overrides, passes):
    made = []

    class Counting(Contrastive):
        def gather_features(self, model, batch):
            assert not any(one() for one in made)
            features = super().gather_features(model, batch)
            made.append(weakref.ref(features["left"]))
            return features

    run(tmp_path, Counting, "train.max_steps=1", *overrides)
    assert len(made) == passes


def changing(change):
    class Changed(Contrastive):
        def gather_features(self, model, batch):
            return change(super().gather_features(model, batch), model)

    return Changed


def follows(features, model):
    with torch.no_grad():
        model.teacher[0].bias += 1e-4
    return features


OWN = torch.Generator().manual_seed(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda made, _: list(made.values()), "must return a dict of tensors"),
        (lambda made, model: made | {"scale": model.temperature}, "one row a sample"),
        (lambda made, _: made | {"all": made["left"] @ made["left"].T}, "padded to a fixed size"),
        (
            lambda made, _: made | {"left": made["left"] * torch.rand(4, generator=OWN)},
            "gave another left when it was run again",
        ),
        (follows, "Each forward pass changes teacher.0.bias"),
    ],
)
def test_a_mistake_is_named(tmp_path, change, words):
    with pytest.raises(InputError, match=words):
        run(tmp_path, changing(change), MICRO)


def test_several_phases_are_refused_beside_it(tmp_path):
    class Both(Adversarial):
        gather_features = Contrastive.gather_features

    with pytest.raises(InputError, match=r"gather_features\(\) and several phases"):
        run(tmp_path, Both)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_compiled(tmp_path, strategy):
    options = "train.compile=true", f"train.strategy={strategy}"
    # Tracing is what could go wrong here, and making kernels takes minutes.
    command(tmp_path, 2, "Traced", MICRO, *options).ok(900)
    assert_equals(tmp_path, Contrastive().plain())
