"""train.strategy=fsdp, on a model whose shards are uneven and in part empty."""

import pytest
from engine.toys import (
    INTERRUPTED,
    ROUGH,
    assert_close,
    assert_identical,
    checkpoints,
    evaluate,
    kill_and_continue,
    tensors,
    train,
)

from support import result
from tasks import toy

FSDP = "train.strategy=fsdp"
RECIPES = (
    "model.tied=true",
    "train.clip_grad=0.1",
    "train.ema=0.5",
    "train.freeze=[blocks.0.0.weight]",
    "train.groups=[{match:head.*,lr:0.01}]",
    "train.activation_checkpointing=true",
    "train.micro_batch_size=3",
)


@pytest.mark.slow
def test_it_learns_what_one_rank_does_with_every_recipe(tmp_path, unbroken):
    run = tmp_path / "run"
    kill_and_continue(run, 3, FSDP, *RECIPES)
    assert_close(run, unbroken(1, *RECIPES))
    toy.Net(tied=True).load_state_dict(tensors(run))
    last = run / "checkpoints" / "step_00000014"
    assert len(list(last.glob("rank*.safetensors"))) == 3
    evaluate(tmp_path / "scored", 1, last).ok()
    assert result(tmp_path / "scored")["metrics"] == result(run)["metrics"]


@pytest.mark.slow
def test_it_resumes_to_the_same_bits(tmp_path, unbroken):
    options = FSDP, *ROUGH
    kill_and_continue(tmp_path / "run", 2, *options)
    assert_identical(tmp_path / "run", unbroken(2, *options))
    evaluate(tmp_path / "scored", 1, tmp_path / "run").ok()
    assert result(tmp_path / "scored")["metrics"] == result(tmp_path / "run")["metrics"]


@pytest.mark.slow
@pytest.mark.parametrize("optim", ["adamw", "sgd"])
def test_a_run_moves_between_strategies_and_sizes(tmp_path, unbroken, optim):
    options = *RECIPES, f"optim={optim}", "task.pause=0.15"  # Slow steps vote at every step.
    for ranks, strategy in [(2, "ddp"), (3, "fsdp"), (2, "fsdp"), (1, "fsdp"), (4, "fsdp")]:
        way = f"train.strategy={strategy}"
        process = train(tmp_path, ranks, *options, way, fault="loss 2 0 SIGTERM").wait()
        assert process.code == INTERRUPTED, process.output
    train(tmp_path, 3, *options, "train.strategy=ddp").ok()
    assert len({start["step"] for start in result(tmp_path)["starts"]}) == 6
    assert_close(tmp_path, unbroken(1, *RECIPES, f"optim={optim}"))


@pytest.mark.slow
def test_one_ranks_bad_shard_is_never_published(tmp_path):
    process = train(tmp_path, 2, FSDP, "train.log_every=100", fault="loss 4 1 nan_gradient")
    process.fails("not finite after step 4")
    assert checkpoints(tmp_path) == [2]


@pytest.mark.slow
def test_a_lost_shard_falls_back(tmp_path, unbroken):
    options = FSDP, *ROUGH
    assert train(tmp_path, 2, *options, fault="loss 5 1 SIGUSR1").wait().code == INTERRUPTED
    (tmp_path / "checkpoints" / f"step_{checkpoints(tmp_path)[-1]:08d}/rank1.safetensors").unlink()
    assert "rank1.safetensors is missing" in train(tmp_path, 2, *options).ok().stderr
    assert_identical(tmp_path, unbroken(2, *options))


@pytest.mark.slow
def test_bf16(unbroken):
    assert_close(unbroken(2, FSDP, "train.precision=bf16"), unbroken(1), 0.02)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("train.exact=true", "train.exact cannot hold"),
        ("train.precision=fp16", "no loss scaling"),
        ("model.transposed=true", "cannot shard head.weight"),
        ("optim._target_=toy.KeepsSums", "blocks.0.0.weight/sum is not split by rows"),
    ],
)
def test_what_it_cannot_do_is_refused(tmp_path, options, words):
    train(tmp_path, 2, FSDP, options).fails(words)
