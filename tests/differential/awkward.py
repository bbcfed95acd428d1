"""Models and optimizers that plain PyTorch trains correctly. Each is a kind that real code has."""

import copy

import torch
from torch import nn
from torch.nn.utils import parametrizations

ALWAYS = "plain", "micro-batches", "exact", "ranks", "ranks, micro-batches", "fsdp"
SEVERAL_PASSES = "exact", "ranks, micro-batches"


class Ordinary(nn.Module):
    """The base of every case. `count` is the number of steps so far, and is saved."""

    overrides = ()
    refused = ()  # the ways in which it gets a plain message instead, and ...
    words = ""  # ... what that says
    sees_batch = False  # whether a sample's output depends on the others in its pass
    whole = False  # whether the judge takes the whole batch even where Muster has micro-batches

    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 8))
        self.head = nn.Linear(8, 1)
        self.register_buffer("count", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        return self.head(self.trunk(x))

    def loss(self, x, y):
        return ((self(x) - y) ** 2).sum()

    @staticmethod
    def optimizer(parameters, lr):
        return torch.optim.SGD(parameters, lr=lr, momentum=0.9)


class Teacher(Ordinary):
    """A copy with no gradient that follows by momentum: MoCo, BYOL, DINO, BLIP."""

    refused = SEVERAL_PASSES
    words = "Each forward pass changes slow"

    def __init__(self):
        super().__init__()
        self.slow = copy.deepcopy(self.trunk).requires_grad_(False)

    def forward(self, x):
        return self.head(self.trunk(x) + self.slow(x))

    def loss(self, x, y):
        for slow, fast in zip(self.slow.parameters(), self.trunk.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.5)
        return super().loss(x, y)


class Merging(Ordinary):
    """An adapter that eval() merges into a frozen weight and train() takes out, as in loralib."""

    def __init__(self):
        super().__init__()
        self.head.weight.requires_grad_(False)
        self.adapter, self.merged = nn.Parameter(torch.zeros(1, 8)), False

    def train(self, mode=True):
        if mode == self.merged:
            self.head.weight.data += (-1 if mode else 1) * self.adapter.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        hidden = self.trunk(x)
        return self.head(hidden) + (0 if self.merged else hidden @ self.adapter.T)


class FrozenNorm(Ordinary):
    """A BatchNorm that its owner froze and left in eval mode. No other layer stays in that mode."""

    def __init__(self):
        super().__init__()
        self.trunk.append(nn.BatchNorm1d(8).requires_grad_(False).eval())


class LoadedInEval(Ordinary):
    """Hugging Face models load in eval mode, and must still train in training mode."""

    class Scale(nn.Module):
        def forward(self, x):
            return 0.5 * x if self.training else x

    def __init__(self):
        super().__init__()
        self.trunk.append(self.Scale()).eval()


class Attack(Ordinary):
    """Adversarial training, which clears the gradients that the attack left."""

    refused = ("fsdp",)
    words = "train.strategy=ddp"
    whole = True

    def loss(self, x, y):
        probe = x.clone().requires_grad_()
        (push,) = torch.autograd.grad(super().loss(probe, y), probe)
        self.zero_grad()
        return super().loss(x + 0.1 * push.sign(), y)


class Thawing(Ordinary):
    """A trunk that is frozen for the first steps."""

    def loss(self, x, y):
        self.trunk.requires_grad_(bool(self.count > 7))
        return super().loss(x, y)


class FrozenAtFirst(Thawing):
    """The same, frozen from the start. A refusal must say where to thaw instead."""

    refused = ALWAYS
    words = "before_step"

    def __init__(self):
        super().__init__()
        self.trunk.requires_grad_(False)


class ExtraState(Ordinary):
    """State that is no tensor, kept by torch's get_extra_state."""

    refused = SEVERAL_PASSES
    words = "the extra state of the model"

    def __init__(self):
        super().__init__()
        self.fitted = {"scale": 1.0}

    def get_extra_state(self):
        return self.fitted

    def set_extra_state(self, state):
        self.fitted = state

    def forward(self, x):
        if self.training:
            self.fitted = {"scale": self.fitted["scale"] * 0.95}
        return super().forward(x * self.fitted["scale"])


class GrowingBuffer(Ordinary):
    """A buffer whose shape is known only later, with a loading hook: quantization's observers."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(0))

    def _load_from_state_dict(self, state, prefix, *args):
        self.shift = torch.empty_like(state[prefix + "shift"])
        super()._load_from_state_dict(state, prefix, *args)

    def forward(self, x):
        if not len(self.shift):
            self.shift = x.new_full((5,), 0.25)
        return super().forward(x + self.shift)


class Recomputed(Ordinary):
    """Spectral norm updates its buffers in each forward pass, and must not in a recomputed one."""

    overrides = ("train.activation_checkpointing=true",)

    def __init__(self):
        super().__init__()
        parametrizations.spectral_norm(self.trunk[2])


class Complex(Ordinary):
    """Complex weights, as in Fourier operators. At a decay of 0 the average is the weights."""

    overrides = ("train.ema=0.0",)
    refused = ("fsdp",)
    words = "cannot shard turn"

    def __init__(self):
        super().__init__()
        self.turn = nn.Parameter(torch.full((8,), 1 + 1j, dtype=torch.complex128))

    def forward(self, x):
        return self.head((self.trunk(x) * self.turn * self.turn).real + self.trunk(x))


class Lazy(Ordinary):
    refused = ALWAYS
    words = "lazy module"

    def __init__(self):
        super().__init__()
        self.norm = nn.LazyInstanceNorm1d(track_running_stats=False)

    def forward(self, x):
        return self.head(self.norm(self.trunk(x).unflatten(1, (2, 4))).flatten(1))


class Sparse(Ordinary):
    refused = ALWAYS
    words = "sparse gradients"

    def __init__(self):
        nn.Module.__init__(self)
        self.table = nn.Embedding(4, 1, sparse=True)
        self.register_buffer("count", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        return self.table((x[:, 0] > 0) + 2 * (x[:, 1] > 0))

    optimizer = torch.optim.SparseAdam


class Closure(Ordinary):
    refused = ALWAYS
    words = "needs a closure"
    optimizer = torch.optim.LBFGS


class SharedState(Ordinary):
    """Optimizer state that belongs to no parameter, as MADGRAD's step count."""

    class optimizer(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure=None):
            self.state["k"] = self.state.get("k", torch.zeros(1)) + 1
            for parameter in self.param_groups[0]["params"]:
                parameter -= 0.1 * parameter.grad / self.state["k"].item()


class TwoModes(Ordinary):
    """An optimizer with train() and eval(), as schedule-free ones have."""

    class optimizer(torch.optim.SGD):
        def shift(self, training):
            group = self.param_groups[0]
            if group.get("training", False) != training:
                group["training"] = training
                for parameter in group["params"]:
                    parameter.data += 0.01 if training else -0.01

        def train(self):
            self.shift(True)

        def eval(self):
            self.shift(False)

        def step(self, closure=None):
            if not self.param_groups[0].get("training"):
                raise RuntimeError("step() needs train()")
            super().step()
