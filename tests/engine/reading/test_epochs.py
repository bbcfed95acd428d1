"""What a dataset is told of epochs, where a fork goes on, and what a sampler's order costs."""

import json
import multiprocessing
import tracemalloc
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from inprocess import batches_of
from torch.utils import data as td

from muster.data import Mixture, Records
from muster.engine import InputError, Task
from muster.engine.checkpoint.upgrade import LOOP
from muster.engine.train import make_batches

CPU = torch.device("cpu")


class Listing(Task):
    def collate(self, samples):
        return samples


class Sampling(Listing):
    def __init__(self, order):
        self.order = order

    def sampler(self, data, epoch):
        return self.order(data)


class Told:
    def __init__(self, length):
        self.length = length

    def set_epoch(self, epoch):
        self.epoch = epoch

    def set_step(self, number):
        self.number = number

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.epoch, self.number


def take(batches, done=0, steps=None):
    """The samples of each step, taken as the trainer takes them."""
    found = []
    with closing(batches.load(done, CPU)) as loader:
        for batch in loader:
            batches.advance(batch)
            found.append([tuple(s) if type(s) is list else s for s in batch.micro_batches[0].data])
            if len(found) == steps:
                break
    return found


def joined(lists):
    return [item for one in lists for item in one]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("task", [Listing(), Sampling(td.RandomSampler)])
def test_a_dataset_is_told_through_its_wrappers(task, workers):
    data = td.ConcatDataset([td.Subset(Told(9), [1, 2]), Told(2)])
    found = take(batches_of(task, data, batch_size=2, epochs=3, workers=workers))
    assert found == [[(done // 2, done + 1)] * 2 for done in range(6)]


@pytest.mark.parametrize("workers", [0, 2])
def test_each_part_of_a_mixture_has_its_own_epochs_even_in_one_dataset(workers):
    whole = Told(20)
    parts = {"small": td.Subset(whole, range(3)), "large": td.Subset(whole, range(3, 20))}
    mixture = Mixture(parts, {"small": 1, "large": 1})
    found = take(batches_of(Listing(), mixture, batch_size=4, max_steps=3, workers=workers))
    epochs = [sorted(epoch for epoch, _ in batch) for batch in found]
    assert epochs == [[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 1]]


def test_a_wrapper_that_passes_the_epoch_on_has_the_last_word():
    class Later(td.Subset):
        def set_epoch(self, epoch):
            self.dataset.set_epoch(epoch + 10)

    assert take(batches_of(Listing(), Later(Told(1), [0]), epochs=2)) == [[(10, 1)], [(11, 2)]]


def test_an_epoch_in_shared_memory_is_each_workers_own():
    class Shared(Told):
        def set_epoch(self, epoch):
            self.shared_epoch.value = epoch

        def __getitem__(self, index):
            return self.shared_epoch.value

    data = Shared(1)
    data.shared_epoch = multiprocessing.Value("i", -1)
    assert joined(take(batches_of(Listing(), data, epochs=9, workers=3))) == list(range(9))
    assert data.shared_epoch.value == -1


class Passes(td.IterableDataset):
    """It keeps its epoch as Hugging Face's streams do."""

    def __init__(self):
        self._epoch = torch.tensor(0).share_memory_()

    def set_epoch(self, epoch):
        self._epoch += epoch - self._epoch

    def __iter__(self):
        for number in range(3):
            yield 10 * int(self._epoch) + number


@pytest.mark.parametrize("workers", [0, 3])
def test_a_stream_is_told_its_pass_also_after_a_resume(workers):
    keys = {"batch_size": 2, "max_steps": 6, "workers": workers}
    first = batches_of(Listing(), Passes(), **keys)
    found = take(first, steps=2)
    second = batches_of(Listing(), Passes(), **keys)
    second.load_state_dict(first.state_dict())
    assert joined(found + take(second, 2)) == [0, 1, 2, 10, 11, 12, 20, 21, 22, 30, 31, 32]
    assert second.epoch_of(5) == 3


def test_a_length_that_follows_the_epoch_is_refused():
    class Growing(Told):
        def set_epoch(self, epoch):
            self.epoch = epoch
            self.length = 2 + epoch

    with pytest.raises(InputError, match=r"had 2 samples, and has 3 after set_epoch\(1\)"):
        take(batches_of(Listing(), Growing(2), epochs=2))


@pytest.mark.parametrize("data", [Passes(), Mixture({"a": [1, 2]})])
def test_what_has_no_epochs_refuses_a_sampler_and_settings_in_epochs(data):
    with pytest.raises(InputError, match=r"Remove sampler\(\)"):
        batches_of(Sampling(list), data, max_steps=1)
    with pytest.raises(InputError, match="no epochs that end"):
        batches_of(Listing(), data, max_steps=1, eval_every="epoch")
    with pytest.raises(InputError, match="the warm-up in steps or as a ratio"):
        batches_of(Listing(), data, max_steps=1).steps_in(0.5)


def test_an_index_that_comes_twice_has_two_augmentations():
    class Noisy(Told):
        def __getitem__(self, index):
            return torch.rand(1).item()

    found = joined(take(batches_of(Sampling(lambda _: [0] * 6), Noisy(1), batch_size=4, epochs=2)))
    assert len(set(found)) == 12


def test_drop_last_and_parts_of_epochs_follow_the_sampler():
    task = Sampling(lambda _: iter(range(10)))
    batches = batches_of(task, range(10), batch_size=4, epochs=2, drop_last=True)
    assert (batches.max_steps, batches.steps_in(1.5)) == (4, 3)
    assert joined(take(batches)) == 2 * list(range(8))
    with pytest.raises(InputError, match="10 indices, too few for one step"):
        batches_of(task, range(10), batch_size=11, drop_last=True)


def branch(batches, data, done, size=None):
    """A fork with another batch size, or else a resume. The state passes through JSON."""
    state = LOOP | json.loads(json.dumps(batches.state_dict())) | {"step": done}
    cfg = replace(batches.cfg, batch_size=size or batches.cfg.batch_size)
    branched = make_batches(batches.task, data, cfg, 0, batches.split)
    if size:
        branched.branch_off(state, batches.cfg)
    else:
        branched.load_state_dict(state)
    branched.find_length()
    return branched


@pytest.mark.parametrize("kind", ["shuffled", "records", "sampled"])
@pytest.mark.parametrize("stop", [3, 10, 13])
def test_a_fork_with_another_batch_size_goes_on_at_the_next_sample(tmp_path, kind, stop):
    data = range(1000)
    if kind == "records":
        (tmp_path / "a.jsonl").write_text("".join(f"{number}\n" for number in data))
        data = Records(str(tmp_path / "a.jsonl"))
    task = Sampling(td.RandomSampler) if kind == "sampled" else Listing()
    whole = joined(take(batches_of(task, data, batch_size=104, epochs=3)))

    first = batches_of(task, data, batch_size=104, epochs=3)
    found = take(first, 0, stop)
    fork = branch(first, data, stop, 36)
    found += take(fork, stop, 2)
    again = branch(fork, data, stop + 2, 50)
    found += take(again, stop + 2, 1)
    found = joined(found + take(branch(again, data, stop + 3), stop + 3))
    for start in 0, 1000, 2000:
        assert sorted(found[start : start + 1000]) == list(range(1000))
    assert found == whole or kind == "records"  # Its later epochs are dealt for the new size.
    assert len(found) == 3000


def test_a_fork_of_a_mixture_goes_on_at_the_next_sample_of_each_part():
    data = Mixture({"a": range(100), "b": range(100, 200)}, {"a": 2, "b": 1})
    whole = joined(take(batches_of(Listing(), data, batch_size=7, max_steps=20)))
    first = batches_of(Listing(), data, batch_size=7, max_steps=20)
    found = take(first, 0, 5)
    fork = branch(first, data, 5, 3)
    found += take(fork, 5, 2)
    found = joined(found + take(branch(fork, data, 7), 7))
    for part in range(100), range(100, 200):
        own = [sample for sample in found if sample in part]
        assert own == [sample for sample in whole if sample in part][: len(own)]


def test_an_order_with_no_end_goes_on_from_far_into_it():
    def endless(data):
        while True:
            yield from torch.randperm(len(data)).tolist()

    keys = {"batch_size": 1000, "max_steps": 200}
    whole = take(batches_of(Sampling(endless), range(50), **keys))
    first = batches_of(Sampling(endless), range(50), **keys)
    take(first, 0, 150)
    assert take(branch(first, range(50), 150), 150) == whole[150:]


def test_an_order_takes_less_than_eight_bytes_an_index():
    length = 500_000
    batches = batches_of(Sampling(td.RandomSampler), range(length), batch_size=8)
    tracemalloc.start()
    take(batches, steps=1)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert batches.planner.order.mark.ended
    assert 4 * length < kept + 100 < 8 * length
