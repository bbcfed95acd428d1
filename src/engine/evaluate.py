"""The evaluation loop: fixed batches, taken by whichever rank is free, scored once on rank 0."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from muster import dist
from muster.dist import signals
from muster.dist.torch_private import refusing_collectives
from muster.errors import InputError
from muster.runs.folder import RunFolder
from muster.runs.journal import Encoded, Journal

from .checkpoint.loading import load_weights
from .checkpoint.weights import Weights, read_weights
from .config import EvalSettings, Settings, TrainSettings
from .guards.data import check_evaluation_data
from .guards.digests import digest
from .guards.tallies import TallyGuard
from .parts import memory
from .parts.frozen import FrozenModels, origin_of
from .parts.layout import Layout
from .parts.model import build_model, place_to_run
from .parts.precision import autocast
from .parts.progress import LINE_SECONDS, Progress, describe
from .parts.seeds import generator_states, seed_all
from .predictions import FILE, Collector, decode, one_for_each, read_predictions, write_predictions
from .reading.lengths import lengths_of
from .reading.loading import load
from .reading.streams import as_shards, length_of
from .reading.transfer import to_device
from .reading.units import EvalBatch, Units, count_samples
from .strategies import exchange
from .task import Metrics, Prediction, Task, defines, with_name

log = logging.getLogger(__name__)

Predict = Callable[[Any], Sequence[Prediction]]  # the task's, with its model

COLLECTIVE_IN_PREDICT = (
    "The task's predict() calls a collective of torch.distributed, such as all_reduce, but each "
    "rank takes its own number of batches. Take the call out, as by giving the model no labels, "
    "and add up over the samples in score(). Or use one rank: dist=single."
)
COLLECTIVE_IN_SCORE = (
    "The task's score() or export() calls a collective of torch.distributed, as compute() of "
    "torchmetrics does, but only rank 0 runs them. They get every rank's predictions, so compute "
    "the metrics from those alone. For torchmetrics, make the metric inside score(), with "
    "sync_on_compute=False. A model in shards calls one too: to run it, set eval.strategy=ddp."
)


def evaluate(
    task: Task,
    make_model: Callable[..., nn.Module],
    settings: EvalSettings,
    run: RunFolder,
    device: torch.device,
) -> Metrics:
    """What evaluate.py does."""
    layout = Layout.of(settings.eval.strategy, device)
    weights = None
    if settings.checkpoint:
        weights = read_weights(settings.checkpoint, settings.guards.frozen, layout)
    if weights and weights.task is not None:
        task.load_state_dict(weights.task)
    with dist.main_first():
        task.download()
    split = settings.eval.split
    evaluator = Evaluator(task, settings, run, device, split)
    if not evaluator.sets:
        remedy = "an eval_data()" if split == "eval" else "a test_data()"
        if split == "eval" and defines(task, "test_data"):
            remedy += ", or set eval.split=test"
        raise InputError(f"{type(task).__name__} has nothing to evaluate. Give it {remedy}.")
    if dist.broadcast_object(run.is_up_for_review) and evaluator.confirms_result(settings):
        return {}
    if settings.predictions:
        metrics = evaluator.score_file(Path(settings.predictions).expanduser())
    else:
        evaluator.check()
        if not weights and not task.pretrained and dist.is_main_process():
            log.warning("No checkpoint= is given, so the model has its initial weights.")
        metrics = evaluator.evaluate_stored(make_model, weights, layout, settings.weights_entry)
    if dist.is_main_process():
        tested = {"test_metrics": metrics} if split == "test" else {}
        run.update(**evaluator.facts, **tested)
    return metrics


class FinalTest:
    """A training run's test sets, which are built at its start and scored after its end."""

    def __init__(
        self, task: Task, settings: TrainSettings, run: RunFolder, device: torch.device
    ) -> None:
        # eval.limit is there to keep the evaluations between steps short.
        whole = replace(settings, eval=replace(settings.eval, limit=None))
        self.evaluator = Evaluator(task, whole, run, device, "test", run.path / "test")
        is_sharded = settings.train.strategy == "fsdp" and settings.eval.strategy != "ddp"
        self.layout = Layout.of("fsdp" if is_sharded else "ddp", device)

    def score(self, make_model: Callable[..., nn.Module], step: int) -> None:
        """Scores that step's checkpoint as evaluate.py would. Every rank must call it."""
        evaluator = self.evaluator
        run = evaluator.run
        weights = read_weights(run.checkpoint(step), evaluator.guards.frozen, self.layout)
        evaluator.task.load_state_dict(weights.task or {})
        metrics = evaluator.evaluate_stored(make_model, weights, self.layout)
        log.info(f"test step {step}  {describe(metrics)}")
        if dist.is_main_process():
            run.update(test_metrics=metrics, test_step=step)


class Evaluator:
    def __init__(
        self,
        task: Task,
        settings: Settings,
        run: RunFolder,
        device: torch.device,
        split: str = "eval",
        folder: Path | None = None,
    ) -> None:
        """`split` is `eval` or `test`. With a `folder` for its files, it is not the run's work."""
        self.task = task
        self.split = split
        self.folder = folder
        self.settings = settings
        self.cfg = settings.eval
        self.seed = settings.seed
        self.run = run
        self.device = device
        self.main = dist.is_main_process()
        self.keep_arrays = task.keep_arrays
        self.guards = settings.guards
        self.in_shards = False  # whether a model that `predict` may run is
        seed_all(self.seed, f"{split} data")
        before = generator_states()
        data = task.test_data() if split == "test" else task.eval_data()
        self.drew = generator_states() != before
        self.is_random = False  # whether `collate` or `predict` has drawn on this rank
        self.facts: dict[str, Any] = {}  # about the latest evaluation, for result.json
        self.sets = named_sets(data)
        self.lengths: dict[str, Any] = {}  # of each set's samples, once they are needed

    def check(self) -> None:
        kind = "test set" if self.split == "test" else "evaluation set"
        lengths = {f"{kind} {name}".strip(): length_of(data) for name, data in self.sets.items()}
        dist.require_same("dataset length", lengths)
        if empty := [name for name, length in lengths.items() if not length]:
            raise InputError(f"The {empty[0]} is empty. Check the data.* keys.")
        for name, data in zip(lengths, self.sets.values(), strict=True):
            self.task.check(data)
            if self.guards.data:
                check_evaluation_data(self.task, name, data, self.seed, self.cfg)

    def evaluate_stored(
        self,
        make_model: Callable[..., nn.Module],
        weights: Weights | None,
        layout: Layout,
        entry: str | None = None,
    ) -> Metrics:
        """Builds a model, gives it the weights and scores it. The predictions are kept."""
        model = build_model(self.task, make_model, self.seed, layout)
        if weights:
            load_weights(model, weights, entry)
            weights.entries.clear()
            weights.parameters.clear()
        place_to_run(model, self.task.blocks, layout, self.cfg.precision)
        self.in_shards = layout.is_sharded
        model.eval()
        self.check_model(model)
        origin = (weights and weights.origin) or origin_of(self.settings)
        frozen = FrozenModels(self.task, make_model, origin, self.settings, layout)
        frozen.build(model, self.cfg.precision)
        return self.evaluate(model, keep_as=weights.version if weights else "as built")

    @torch.no_grad()
    def check_model(self, model: nn.Module) -> None:
        """Lets the task try a model that is in eval mode. Every rank must call it."""
        if defines(self.task, "check_model"):
            seed_all(self.seed, "check_model", device=self.device)
            self.task.check_model(model)
        self.serve_other_ranks()

    def evaluate(self, model: nn.Module, keep_as: str | None = None) -> Metrics:
        """Scores a model that is in eval mode. Every rank must call it.

        With `keep_as`, the weights' version, the predictions are kept.
        """
        metrics: Metrics = {}
        journals = []
        self.facts = {"limited_to": None, "data": {}}
        self.serve_other_ranks()  # The model's eval() may have read weights.
        for name, data in self.sets.items():
            folder = self.folder_of(name) if keep_as and self.main else None
            journal = Journal(folder, keep_as, self.keep_arrays)
            journals.append(journal)
            units = self.units_of(name, digests=bool(keep_as))
            predict = partial(with_name(self.task.predict, name or self.split), model)
            done = self.predict(predict, units, journal, brief=not keep_as)
            if keep_as:
                self.facts["data"][name] = digest([done[unit].digest for unit in sorted(done)])
            predictions = self.in_order(done, units) if self.main else []
            if len(predictions) == self.cfg.limit and (units.shards or len(data) > units.length):
                self.facts["limited_to"] = self.cfg.limit
            metrics |= _named(name, self.score(predictions, name, write=bool(keep_as)))
            del predictions  # so that two sets are never in memory together
        for journal in journals:
            journal.discard()
        self.facts["random_predictions"] = any(dist.all_gather(self.is_random))
        return metrics

    def units_of(self, name: str, digests: bool) -> Units:
        """That set in units of work. Every rank must call it."""
        data = self.sets[name]
        if name not in self.lengths:
            seed_all(self.seed, "lengths")
            self.lengths[name] = None if as_shards(data) else lengths_of(self.task, data)
        return Units(self.task, data, self.cfg, self.seed, digests, self.lengths[name])

    def folder_of(self, name: str) -> Path:
        """Where that evaluation set's files go."""
        if self.folder:
            return self.folder / name
        return self.run.path / self.split / name if name else self.run.path

    def confirms_result(self, settings: EvalSettings) -> bool:
        """Whether the data still gives the stored result. Every rank must call it.

        It takes no model. The samples are read again, and the stored predictions are scored again.
        """
        stored = dist.broadcast_object(self.run.result() if self.main else None)
        metrics: Metrics = {}
        for name in self.sets:
            if not settings.predictions:
                units = self.units_of(name, digests=True)
                digests = self.digests(units, range(units.count))
                if digest(list(digests.values())) != stored.get("data", {}).get(name):
                    break
            # Whatever goes wrong here will go wrong again, in the evaluation that follows.
            with suppress(Exception):
                if self.main:
                    predictions = read_predictions(self.folder_of(name))
                    metrics |= _named(name, self.score_alone(predictions, name, None))
        else:
            if dist.broadcast_object(metrics == stored["metrics"]):
                return True
        log.info("The evaluation data may have changed since this result, so it is made again.")
        return False

    def digests(self, units: Units, which: Sequence[int]) -> dict[int, str]:
        """What is in each of these units now. Every rank must call it."""
        rank, world_size = dist.get_dist_info()
        mine = which[rank::world_size]
        with (
            dist.long_work("reading the evaluation set"),
            closing(load(units.digest_of, mine, units.workers, self.device)) as loaded,
        ):
            own = dict(zip(mine, takewhile(lambda _: not signals.received, loaded), strict=False))
        _stop_if_interrupted(unfinished=len(own) < len(mine))
        return dict(sorted(item for part in dist.all_gather(own) for item in part.items()))

    def finished_units(self, units: Units, journal: Journal) -> dict[int, Encoded]:
        """On rank 0, the units that an earlier start has finished. Every rank must call it."""
        done = journal.open(units.length) if self.main else {}
        finished = dist.broadcast_object(sorted(done))
        digests = self.digests(units, finished) if finished else {}
        if any(done[unit].digest not in ("", digests[unit]) for unit in done):
            log.warning("The data has changed, so evaluation starts again.")
            done.clear()
        for unit in done:
            done[unit] = done[unit]._replace(digest=digests[unit])
        if done:
            log.info(f"Continuing after {len(done)} finished batches")
        return done

    def predict(
        self, predict: Predict, units: Units, journal: Journal, brief: bool
    ) -> dict[int, Encoded]:
        """On rank 0, each unit's predictions. Every rank must call it.

        `brief` is for an evaluation during training, whose progress is not the run's.
        """
        done = self.finished_units(units, journal)
        todo = dist.broadcast_object([unit for unit in range(units.count) if unit not in done])
        progress = Progress(self.split, units.name, units.count - len(todo), units.count, brief)
        records_progress = self.main and not brief and not self.folder
        if records_progress:
            self.run.record_progress(len(done), units.count)

        def keep(result: tuple[int, Encoded]) -> None:
            journal.add(*result)
            progress.show(len(done), {})
            if records_progress and self.run.seconds_since_tick() > LINE_SECONDS:
                self.run.tick(len(done))

        tallies = TallyGuard(self.task)
        with closing(progress):
            self.distribute(predict, units, todo, keep)
        if records_progress:
            self.run.tick(len(done))
        _stop_if_interrupted(unfinished=self.main and len(done) < units.count)
        if dist.get_world_size() > 1 or len(todo) < units.count:
            tallies.check()
        return done

    def distribute(
        self, predict: Predict, units: Units, todo: list[int], keep: Callable[[Any], None]
    ) -> None:
        """Each rank takes units from `todo` until none is left, or a signal comes.

        On rank 0, `keep` gets each unit's number and predictions. Every rank must call it.
        """
        fetch = partial(_fetch, units, todo)  # A loader worker that is spawned must unpickle it.
        queue = dist.WorkQueue(len(todo), keep)
        with closing(load(fetch, queue, units.workers, self.device)) as loaded:
            for unit, batches in loaded:
                dist.advance(f"{units.name} {unit}")
                predictions = self.predict_unit(predict, unit, batches)
                if predictions is None:
                    queue.cancel()
                    break
                queue.put((unit, predictions))
            self.serve_other_ranks()
            queue.close()

    def serve_other_ranks(self) -> None:
        """Sends this rank's shards for as long as others need them. Every rank must call it."""
        if self.in_shards:
            exchange.finish()

    @torch.no_grad()
    def predict_unit(
        self, predict: Predict, unit: int, batches: Iterable[EvalBatch]
    ) -> Encoded | None:
        """None if a signal came first."""
        predictions = Collector(self.keep_arrays)
        is_distributed = (
            dist.get_world_size() > 1 and not self.in_shards
        )  # Shards have collectives.
        refusal = InputError(COLLECTIVE_IN_PREDICT)
        digests = []
        for size, batch, content, is_random in batches:
            if signals.received:
                return None
            seed_all(self.seed, "predict", unit, len(predictions), device=self.device)
            before = generator_states(self.device)
            guard = refusing_collectives(refusal) if is_distributed else nullcontext()
            try:
                with guard, autocast(self.cfg.precision, self.device):
                    made = predict(to_device(batch, self.device))
            except RuntimeError as error:
                if memory.is_out_of_memory(error):
                    sizes = {"eval.batch_size": size}
                    error.add_note(memory.advice(sizes, size, self.settings.automatic, False))
                raise
            if len(made) != size or not all(isinstance(one, dict) for one in made):
                raise InputError(f"predict() must give one dict for each of {size} samples.")
            predictions.extend(made)
            digests.append(content)
            self.is_random |= is_random or generator_states(self.device) != before
            dist.advance()
        return predictions.finish()._replace(digest=digest(digests))

    def in_order(self, done: dict[int, Encoded], units: Units) -> list[Prediction]:
        """The units' predictions as one list, each with an `id`. It empties `done`."""
        ordered = (one for unit in sorted(done) for one in decode(done.pop(unit)))
        limited = units.in_order(list(islice(ordered, self.cfg.limit)))
        if not limited:
            raise InputError("The evaluation set's shards hold no records. Check the data.* keys.")
        for index, one in enumerate(limited):
            limited[index] = {"id": index} | one
        return limited

    def score_file(self, path: Path) -> Metrics:
        if len(self.sets) > 1:
            raise InputError(f"predictions= scores one evaluation set, not {list(self.sets)}.")
        ((name, data),) = self.sets.items()
        predictions = []
        if self.main:
            if not path.exists():
                raise InputError(f"{path} does not exist. Give predictions= a file or a folder.")
            with dist.long_work("reading predictions"):
                predictions = self.task.read_predictions(path, data)
                if not defines(self.task, "read_predictions"):
                    samples = count_samples(data, self.seed, self.cfg.limit)
                    predictions = one_for_each(predictions, samples, path)
                    is_limited = samples == self.cfg.limit and length_of(data) != samples
                    self.facts = {"limited_to": samples if is_limited else None}
            self.run.on_progress()
        in_place = path.resolve() == (self.run.path / FILE).resolve()
        return self.score(predictions, name, write=not in_place, folder=self.run.path)

    def score(
        self, predictions: list[Prediction], name: str, write: bool, folder: Path | None = None
    ) -> Metrics:
        """The metrics of the set `name`. Every rank must call it."""
        folder = folder or self.folder_of(name)
        metrics = {}
        if self.main:
            with dist.long_work("scoring"):
                if write:
                    write_predictions(folder, predictions, self.keep_arrays)
                folder.mkdir(parents=True, exist_ok=True)
                metrics = self.score_alone(predictions, name, folder)
        return dist.broadcast_object(metrics)

    def score_alone(self, predictions: list[Prediction], name: str, folder: Path | None) -> Metrics:
        """Rank 0's part of scoring. With a `folder`, the task exports to it first."""
        data = self.sets[name]
        seed_all(self.seed, "score", device=self.device)
        refusal = refusing_collectives(RuntimeError(COLLECTIVE_IN_SCORE))
        with dist.long_work("scoring"), refusal if dist.get_world_size() > 1 else nullcontext():
            if folder:
                self.task.export(predictions, data, folder)
            scores = with_name(self.task.score, name or self.split)(predictions, data)
        return {key: _as_metric(key, value) for key, value in scores.items()}


def named_sets(data: Any) -> dict[str, Any]:
    """What `eval_data` or `test_data` has returned, by name. A lone set's is empty."""
    named = data if isinstance(data, dict) else {"": data}
    return {name: one for name, one in named.items() if one is not None}


def _named(name: str, scores: Metrics) -> Metrics:
    """The scores of the evaluation set `name`, as result.json names them."""
    return {f"{name}/{key}" if name else key: value for key, value in scores.items()}


def _fetch(units: Units, todo: list[int], place: int) -> tuple[int, Iterable[EvalBatch]]:
    return todo[place], units.fetch(todo[place])


def _stop_if_interrupted(unfinished: bool) -> None:
    """Raises on all ranks if a signal left work undone. Every rank must call it.

    A signal that came too late for that is left to the caller.
    """
    own = [*signals.flags(), unfinished]
    *signal_counts, anyone_unfinished = dist.all_reduce_numbers(
        "the end of evaluation", numbers=own
    )
    if anyone_unfinished and (stop := signals.first_flagged(signal_counts)):
        raise signals.Interrupted(stop)


def _as_metric(name: str, value: Any) -> float | None:
    """JSON has no NaN, and no undefined value may pass for the best."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, int | float | None):
        raise InputError(f"score() gave a {type(value).__name__} for {name}. Give one number.")
    return value if value is not None and math.isfinite(value) else None
