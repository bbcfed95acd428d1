"""More of what real repositories do to modules, gradients, buffers and optimizers."""

import copy
import warnings

import torch
from differential.awkward import ALWAYS, SEVERAL_PASSES, Ordinary
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

MANY_RANKS = "ranks", "ranks, micro-batches", "fsdp"

# Modules


class AssignedTeacher(Ordinary):
    """MoCo and BLIP assign to `.data`, which no version counter sees."""

    refused = SEVERAL_PASSES
    words = "Each forward pass changes slow"

    def __init__(self):
        super().__init__()
        self.slow = copy.deepcopy(self.trunk).requires_grad_(False)

    def forward(self, x):
        return self.head(self.trunk(x) + self.slow(x))

    def loss(self, x, y):
        for slow, fast in zip(self.slow.parameters(), self.trunk.parameters(), strict=True):
            slow.data = 0.5 * slow.data + 0.5 * fast.data
        return super().loss(x, y)


class Shuffled(Ordinary):
    """A frozen table whose rows change places, so that its sum and its norm stay as they were."""

    refused = (*SEVERAL_PASSES, "fsdp")
    words = "table"

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.linspace(-1, 1, 8), requires_grad=False)

    def forward(self, x):
        if self.training:
            self.table.data = self.table.data.roll(1)
        return self.head(self.trunk(x) + self.table)


class ClampedTemperature(Ordinary):
    """A scalar that each forward pass clamps, as in BLIP."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        with torch.no_grad():
            self.temperature.clamp_(0.98, 1.02)
        return super().forward(x) * self.temperature


class MaxNorm(Ordinary):
    """Rescales the rows that a batch looks up, so each rank changes other ones."""

    refused = (*MANY_RANKS, "exact")
    words = "table.weight"

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(997, 8, max_norm=0.5)

    def forward(self, x):
        return self.head(self.trunk(x) + self.table((x[:, 0] * 1e4).long() % 997))


class Tied(Ordinary):
    """One weight in two blocks."""

    def __init__(self):
        super().__init__()
        self.trunk.extend([nn.Tanh(), nn.Linear(8, 8)])
        self.trunk[4].weight = self.trunk[2].weight


class WeightNorm(Ordinary):
    """DINO's head: the old weight_norm, with a frozen gain."""

    def __init__(self):
        super().__init__()
        with warnings.catch_warnings(action="ignore"):
            nn.utils.weight_norm(self.head).weight_g.requires_grad_(False)


class OldSpectralNorm(Ordinary):
    """Its loading hook reads the version numbers that a state dict carries."""

    def __init__(self):
        super().__init__()
        nn.utils.spectral_norm(self.trunk[2])


class Pruned(Ordinary):
    def __init__(self):
        super().__init__()
        prune.l1_unstructured(self.trunk[2], "weight", 0.5)


class LoraLayer(Ordinary):
    """loralib's own form: the layer merges its adapter, and the model is built in eval mode."""

    class Layer(nn.Linear):
        merged = False

        def train(self, mode=True):
            super().train(mode)
            if mode == self.merged:
                self.weight.data += (-1 if mode else 1) * self.adapter.data
                self.merged = not mode

        def forward(self, x):
            return super().forward(x) + (0 if self.merged else x @ self.adapter.T)

    def __init__(self):
        super().__init__()
        self.trunk[2] = self.Layer(8, 8).requires_grad_(False)
        self.trunk[2].adapter = nn.Parameter(torch.zeros(8, 8))
        self.eval()


class KeepsTeacherInEval(Ordinary):
    """Overrides train() as mmdetection's backbones do, and returns nothing from it."""

    def __init__(self):
        super().__init__()
        self.trunk.append(nn.BatchNorm1d(8))

    def train(self, mode=True):
        super().train(mode)
        self.trunk[3].eval()


class Counter(Ordinary):
    """A warm-up that follows a number which no state dict has."""

    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        self.steps += self.training
        return super().forward(x) * min(self.steps / 20, 1)


class Cache(Ordinary):
    """A rotary embedding's cache and its length, which must not be restored without each other."""

    def __init__(self):
        super().__init__()
        self.length = 0
        self.cached = None

    def forward(self, x):
        if self.length < 5:
            self.length = 5
            self.cached = torch.arange(5.0, dtype=x.dtype).cos()
        return super().forward(x * self.cached)


class Scripted(Ordinary):
    """A TorchScript module, whose tables of parameters and buffers are no dicts."""

    refused = ("fsdp",)
    words = "TorchScript"
    sees_batch = True

    def __init__(self):
        super().__init__()
        with warnings.catch_warnings(action="ignore"):
            self.norm = torch.jit.script(nn.BatchNorm1d(5))

    def forward(self, x):
        return super().forward(self.norm(x))


class Recurrent(Ordinary):
    """An LSTM keeps a list of its own parameters, and attention has a fast path in eval mode."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 2, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(2, 2, 4, 0, batch_first=True, norm_first=True)

    def forward(self, x):
        sequence = self.lstm(self.trunk(x).unflatten(1, (4, 2)))[0]
        return self.head(self.attention(sequence).flatten(1))


class Orthogonal(Ordinary):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.orthogonal(self.trunk[2])
        original = self.trunk[2].parametrizations.weight.original
        original.data = original.data.contiguous()


class RenamesKeys(Ordinary):
    """State dict hooks that write and read another naming, in another precision."""

    def __init__(self):
        super().__init__()
        self.register_state_dict_post_hook(RenamesKeys.rename)
        self.register_load_state_dict_pre_hook(RenamesKeys.rename_back)

    def rename(self, state, prefix, metadata):
        state["classifier"] = state.pop("head.weight").half()

    def rename_back(self, state, *_):
        state["head.weight"] = state.pop("classifier")


class RarelyUsed(Ordinary):
    """A layer that goes unused for some steps, in which momentum must not move it."""

    def __init__(self):
        super().__init__()
        self.rare = nn.Linear(5, 1)

    def loss(self, x, y):
        return super().loss(x, y - self.rare(x) if self.count % 4 == 1 else y)


class ChoosesBlock(Ordinary):
    """Experts of one size, of which each pass calls those that its samples pick."""

    refused = ("fsdp",)
    words = "same blocks in the same order"

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(5, 1) for _ in range(6))

    def forward(self, x):
        picks = (x[:, 0] * 1e4).long() % 6
        outputs = super().forward(x)
        for pick in picks.unique().tolist():
            outputs = outputs + self.experts[pick](x) * (picks == pick)[:, None]
        return outputs


class ReadsBlockWeight(Ordinary):
    """A penalty on a layer's weight, outside that layer's forward pass."""

    refused = ("fsdp",)
    words = "train.strategy=ddp"

    def loss(self, x, y):
        return super().loss(x, y) + 0.01 * (x @ self.trunk[0].weight.T).square().sum()


# Gradients


class ClampedGradients(Ordinary):
    """Hooks on parameters, which were written for the gradient of the mean."""

    whole = True

    def __init__(self):
        super().__init__()
        self.trunk[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        self.head.weight.register_post_accumulate_grad_hook(self.clamp)

    @staticmethod
    def clamp(parameter):
        parameter.grad.clamp_(-0.01, 0.01)


class AttackWithBackward(Ordinary):
    """The attack calls backward(), and then clears what that left on the weights."""

    refused = ("fsdp",)
    words = "train.strategy=ddp"
    whole = True

    def loss(self, x, y):
        probe = x.clone().requires_grad_()
        super().loss(probe, y).backward()
        self.zero_grad(set_to_none=False)
        return super().loss(x + 0.1 * probe.grad.sign(), y)


class OwnBackward(Ordinary):
    """A penalty with a backward pass of its own, which no count would divide."""

    refused = ALWAYS
    words = "left a gradient on|backward pass of its own"

    def loss(self, x, y):
        self.trunk(x).square().mean().backward()
        return super().loss(x, y)


class GradientPenalty(Ordinary):
    refused = ("fsdp",)
    words = "train.strategy=ddp"

    def loss(self, x, y):
        x = x.clone().requires_grad_()
        outputs = self(x)
        (slope,) = torch.autograd.grad(outputs.sum(), x, create_graph=True)
        return ((outputs - y) ** 2).sum() + 0.1 * slope.square().sum()


class OwnCheckpointing(Ordinary):
    """The old, reentrant kind, which runs a backward pass inside the backward pass."""

    def loss(self, x, y):
        hidden = checkpoint(self.trunk, x.clone().requires_grad_(), use_reentrant=True)
        return ((self.head(hidden) - y) ** 2).sum()


class SparseTable(Ordinary):
    refused = ("fsdp",)
    words = "train.strategy=ddp"

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 1, sparse=True)

    def forward(self, x):
        return super().forward(x) + self.table((x[:, 0] > 0) + 2 * (x[:, 1] > 0))

    @staticmethod
    def optimizer(parameters, lr):
        return torch.optim.SGD(parameters, lr=lr)


# Buffers


class Normalised(Ordinary):
    sees_batch = True
    overrides = ("train.activation_checkpointing=true",)

    def __init__(self):
        super().__init__()
        self.trunk.append(nn.BatchNorm1d(8))


class UnsavedBuffer(Ordinary):
    """A buffer with persistent=False that training changes all the same."""

    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(()), persistent=False)

    def forward(self, x):
        if self.training:
            self.gain.mul_(0.97)
        return super().forward(x * self.gain)


class LateBuffers(Ordinary):
    """One that starts as None and one that grows, with no hook to load them."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", None)
        self.register_buffer("history", torch.zeros(0))

    def forward(self, x):
        if self.training:
            self.shift = x.new_full((5,), 0.25)
            self.history = torch.cat([self.history, x.new_ones(1)])
        return super().forward(x + self.shift * len(self.history) / 50)


class OddBuffers(Ordinary):
    """Infinite, expanded, sparse, and None."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0, 0, 0, 0, -torch.inf]))
        self.register_buffer("graph", torch.eye(5).roll(1, 0).to_sparse())
        self.register_buffer("absent", None)
        self.register_buffer("positions", torch.arange(5).expand(2, 5), persistent=False)

    def forward(self, x):
        mixed = (self.graph @ x.T).T + 0.1 * self.positions[0]
        return super().forward((mixed + self.mask).softmax(1))


# Optimizers


class MasterWeights(Ordinary):
    """State of other types than the parameter's, which torch's load_state_dict converts."""

    class optimizer(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        def step(self):
            for parameter in self.param_groups[0]["params"]:
                state = self.state[parameter]
                state["turn"] = state.get("turn", torch.tensor(0)) + 1
                state.setdefault("rule", "halved")
                rate = self.param_groups[0]["lr"] / (2 if state["rule"] == "halved" else 1)
                parameter.data = (
                    parameter.data - rate * int(1 + (state["turn"] & 1)) * parameter.grad
                )


class Lookahead(Ordinary):
    """A state dict with a key of its own."""

    class optimizer(torch.optim.SGD):
        steps = 0

        def step(self, closure=None):
            super().step()
            self.steps += 1
            for parameter in self.param_groups[0]["params"] if self.steps % 4 == 0 else ():
                slow = self.state[parameter].setdefault("slow", parameter.detach().clone())
                parameter.data.copy_(slow.lerp_(parameter.data, 0.5))

        def state_dict(self):
            return super().state_dict() | {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]
            super().load_state_dict(state)


class AdaptsItsRate(Ordinary):
    """An optimizer that changes its own learning rate, which a constant schedule leaves alone."""

    class optimizer(torch.optim.SGD):
        def step(self, closure=None):
            super().step()
            self.param_groups[0]["lr"] *= 0.9


class Factored(Ordinary):
    """State in other shapes than the parameter's."""

    refused = ("fsdp",)
    words = "ddp"
    optimizer = torch.optim.Adafactor


class DividedState(Ordinary):
    """Each rank keeps the momentum of some parameters only, as distributed Muon does."""

    refused = ("ranks", "ranks, micro-batches", "fsdp")
    words = "Muon"

    class optimizer(torch.optim.SGD):
        def step(self, closure=None):
            super().step()
            rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
            self.state[self.param_groups[0]["params"][rank]]["owned"] = torch.ones(())
