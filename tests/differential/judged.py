"""One task for all cases, and the plain loop that says what is right."""

import os
import signal

import numpy as np
import torch
from differential import awkward, habits

from muster.engine import Task
from muster.engine.parts.seeds import seed_of

STEPS, STOP, EVERY, RATE, SAMPLES = 12, 5, 3, 0.05, 16
CASES = {
    name: kind
    for module in (awkward, habits)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, awkward.Ordinary)
}


def model(case):
    with torch.random.fork_rng():
        torch.manual_seed(3)
        return CASES[case]().double()


def optimizer(parameters, case, lr):
    return CASES[case].optimizer(parameters, lr=lr)


def samples():
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(SAMPLES, 5, generator=generator, dtype=torch.float64)
    return torch.utils.data.TensorDataset(x, x[:, :1] * x[:, 1:2])


class Judged(Task):
    def train_data(self):
        return samples()

    eval_data = train_data

    def before_step(self, model, step):
        if step.number == STOP and os.environ.get("STOP"):
            os.kill(os.getpid(), signal.SIGTERM)

    def loss(self, model, batch):
        model.count += 1
        return model.loss(*batch), len(batch[0])

    def predict(self, model, batch):
        return [{"error": error} for error in (model(batch[0]) - batch[1]).abs().flatten()]

    def score(self, predictions, data):
        return {"error": sum(one["error"] for one in predictions)}


@torch.no_grad()
def error_of(net):
    x, y = samples().tensors
    return float((net(x) - y).abs().sum())


def plain_loop(case, replicas=1, passes=1):
    """Each evaluation's error, from torch alone.

    The batch is cut into `replicas` of so many `passes` each. As under torch's own DDP, every
    replica starts from the step's buffers, and the first one's are kept.
    """
    net = model(case)
    x, y = samples().tensors
    stepper = optimizer([{"params": net.parameters()}], case, RATE)
    norms = [m for m in net.modules() if isinstance(m, torch.nn.BatchNorm1d) and not m.training]
    if net.whole:
        replicas = passes = 1
    errors = []
    for step in range(STEPS):
        net.train()
        for norm in norms:
            norm.eval()
        getattr(stepper, "train", lambda: None)()
        stepper.zero_grad()
        order = np.random.RandomState(seed_of(0, "order", step) >> 32).permutation(SAMPLES)
        parts = order.reshape(replicas, passes, -1)
        if not net.sees_batch:  # One replica does, in each pass, what all do side by side.
            parts = parts.swapaxes(0, 1).reshape(1, passes, -1)
        buffers = [copy_buffers(net)]
        for replica in parts:
            set_buffers(net, buffers[0] if len(parts) > 1 else {})
            for rows in replica:
                net.count += 1
                (net.loss(x[rows], y[rows]) / SAMPLES).backward()
            buffers.append(copy_buffers(net))
        set_buffers(net, buffers[1] if len(parts) > 1 else {})
        stepper.step()
        if (step + 1) % EVERY == 0:
            getattr(stepper, "eval", lambda: None)()
            net.eval()
            errors.append(error_of(net))
    return errors


def copy_buffers(net):
    return {name: buffer.clone() for name, buffer in net.named_buffers()}


def set_buffers(net, values):
    for name, value in values.items():
        net.get_buffer(name).copy_(value)
