"""Tasks on sequences of many lengths. Each pass notes its rank and its samples in $PASSES."""

import json
import os

import torch
import torch.nn.functional as F
from torch import nn

from muster import dist
from muster.data import Mixture
from muster.engine import Task

SAMPLES = 48


def sequences(count=SAMPLES, seed=0):
    draw = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 12, (count,), generator=draw) ** 2
    return [torch.randn(length, 4, generator=draw) for length in lengths]


def network(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 4))


class Ragged(Task):
    def __init__(self, order="shuffled", pads=False):
        self.order = order
        self.pads = pads

    def build_model(self, make):
        return network()

    def train_data(self):
        data = sequences()
        return Mixture({"b": data[:9], "a": data[9:]}) if self.order == "mixture" else data

    def eval_data(self):
        return sequences(21, seed=1)

    def lengths(self, data):
        return (len(data[index]) for index in range(len(data)))

    def collate(self, samples):
        return samples

    def loss(self, model, batch):
        with open(os.environ.get("PASSES", os.devnull), "a") as file:
            print(json.dumps([dist.get_rank(), list(map(len, batch))]), file=file)
        x = torch.cat(batch)
        errors = (model(x) - x.flip(1)).square().sum(1)
        is_far = x[:, 0] > 1
        terms = {"far": (errors[is_far].sum(), is_far.sum()), "never": (0, 0), "rows": len(batch)}
        return errors.sum(), len(x), terms

    def predict(self, model, batch):
        sums = [part.sum() for part in model(torch.cat(batch)).split(list(map(len, batch)))]
        longest = max(map(len, batch))
        return [
            {"length": len(x), "longest": longest, "sum": y}
            for x, y in zip(batch, sums, strict=True)
        ]

    def score(self, predictions, data):
        return {"sum": sum(one["sum"] * (n + 1) for n, one in enumerate(predictions))}


class Sampled(Ragged):
    def sampler(self, data, epoch):
        return torch.randint(len(data), (len(data),)).tolist()


class Neighbours(Sampled):
    """A loss over the global batch, in which a sample's place matters."""

    def gather_features(self, model, batch):
        parts = model(torch.cat(batch)).split(list(map(len, batch)))
        return {"mean": torch.stack([part.mean(0) for part in parts])}

    def loss(self, model, batch, features, rows):
        scores = features["mean"][rows] @ features["mean"].T
        return F.cross_entropy(scores, (rows + 1) % scores.shape[1], reduction="sum"), len(rows)


def without_lengths(kind):
    return type(kind.__name__, (kind,), {"lengths": Task.lengths})


PlainRagged, PlainSampled, PlainNeighbours = map(without_lengths, (Ragged, Sampled, Neighbours))


class Distilled(Ragged):
    """Its frozen models are the one that it started as, and a random teacher with dropout."""

    def build_model(self, make):
        self.model = network()
        return self.model

    def build_frozen_models(self, make):
        self.start = make()
        self.teacher = nn.Sequential(nn.Dropout(0.5), network(16))
        return {"start": self.start, "train": self.teacher}

    def target(self, x):
        assert self.model is not self.start
        return self.start(x) + self.teacher(x)

    def loss(self, model, batch):
        x = torch.cat(batch)
        return (model(x) - self.target(x)).square().sum(), len(x)

    def predict(self, model, batch):
        # Ranks need different models at the same time.
        return [{"sum": (self.target(x) if len(x) % 2 else model(x)).sum()} for x in batch]


class Generating(Ragged):
    """Samples from its model in the loss, as reinforcement learning does."""

    def build_model(self, make):
        from transformers import GPT2Config, GPT2LMHeadModel

        ends = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
        return GPT2LMHeadModel(GPT2Config(vocab_size=4, n_embd=8, n_layer=2, n_head=2, **ends))

    def eval_data(self):
        return None

    def loss(self, model, batch):
        prompts = torch.ones(len(batch), 2, dtype=torch.long)
        options = {"do_sample": True, "max_new_tokens": 20}
        if self.order == "together":
            tokens = model.generate(prompts, synced_gpus=True, **options)
        else:
            tokens = [model.generate(prompt[None], **options) for prompt in prompts][-1]
        return model(tokens, labels=tokens).loss * len(batch), len(batch)
