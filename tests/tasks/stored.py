"""Tasks of the runs in tests/released/of_4cd6740. Their results must stay what they are."""

from functools import partial

import torch
from toy import Points, Toy, fault

from muster.data import Mixture, Records
from muster.engine import Task


def point_of(points, record):
    return points[record["n"]]


class Mixed(Toy):
    """Reads records.jsonl in the working folder."""

    def train_data(self):
        points = super().train_data()
        records = Records("records.jsonl", partial(point_of, points))
        parts = {"records": records, "points": Points("more", 9)}
        return Mixture(parts, {"records": 0.7, "points": 0.3})


class FrozenGroups(Toy):
    """Its first two groups begin frozen. One thaws before the stop, and the other after it."""

    def build_model(self, make):
        model = make()
        model.blocks.requires_grad_(False)
        return model

    def parameter_groups(self, model):
        return [
            {"params": model.blocks[0].parameters(), "lr": 0.01},
            {"params": model.blocks[1].parameters(), "lr": 0.02, "weight_decay": 0.3},
            {"params": [*model.gate.parameters(), *model.head.parameters()]},
        ]

    def before_step(self, model, step):
        model.blocks[1].requires_grad_(step.number >= 2)
        model.blocks[0].requires_grad_(step.number >= 7)


class HiddenStates(Task):
    """Asks a Llama for its hidden states, for which transformers installs hooks and sets a flag."""

    def __init__(self, **unused):
        pass

    def build_model(self, make):
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8}
        config = LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
        return LlamaForCausalLM(config)

    def train_data(self):
        return list(torch.randint(8, (12, 5), generator=torch.Generator().manual_seed(0)))

    def eval_data(self):
        return self.train_data()

    def errors(self, model, tokens):
        output = model(tokens, output_hidden_states=True)
        states = sum(state.tanh().square().mean((1, 2)) for state in output.hidden_states)
        return (output.logits - 1).square().mean((1, 2)) + states

    def loss(self, model, batch):
        fault("loss")
        return self.errors(model, batch).sum(), len(batch)

    def predict(self, model, batch):
        return [{"error": error} for error in self.errors(model, batch)]

    def score(self, predictions, data):
        return {"error": sum(one["error"] for one in predictions) / len(predictions)}
