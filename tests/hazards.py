"""Recipes that do what researchers' code does, and that an engine could get silently wrong."""

import copy
import os
import random

import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional
from torch.utils.data import TensorDataset

from tests.recipes import Line, randomise


def using(recipe):
    return ["recipe=line", f"recipe._target_={recipe.__module__}.{recipe.__name__}"]


class Net(nn.Module):
    """Two blocks, between layers and a parameter that are in no block."""

    def __init__(self, block=lambda: nn.Linear(6, 6)):
        super().__init__()
        self.first = nn.Linear(4, 6)
        self.blocks = nn.ModuleList([block(), block()])
        self.last = nn.Linear(6, 2)
        self.gain = nn.Parameter(torch.ones(2))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = torch.tanh(block(x))
        return self.last(x) * self.gain


class Hazard(Line):
    block = staticmethod(lambda: nn.Linear(6, 6))

    def model(self):
        torch.manual_seed(0)
        return randomise(Net(self.block))


# Writes to parameters


class Clamped(Hazard):
    def loss(self, model, batch):
        with torch.no_grad():
            model.gain.clamp_(-0.1, 0.1)
        return super().loss(model, batch)


class Teacher(Hazard):
    """A frozen teacher follows the student through `.data`, and feeds the loss."""

    def model(self):
        model = super().model()
        model.teacher = nn.Parameter(torch.zeros(2), requires_grad=False)
        return model

    def loss(self, model, batch):
        if model.training:
            model.teacher.data.lerp_(model.gain.detach().to(model.teacher.dtype), 0.5)
        return {"loss": functional.mse_loss(model(batch[0]) + model.teacher, batch[1])}


class WrittenInBackward(Teacher):
    def loss(self, model, batch):
        def hook(gradient):
            model.teacher.data.fill_(0.1 * self.step)

        output = model(batch[0]) + model.teacher.clone()
        if output.requires_grad:
            output.register_hook(hook)
        return {"loss": functional.mse_loss(output, batch[1])}


class WrittenThroughViews(Hazard):
    def model(self):
        model = super().model()
        self.views = list(model.last.state_dict().values())
        return model

    def loss(self, model, batch):
        for view in self.views if model.training else ():
            view.clamp_(-0.1, 0.1)
        return super().loss(model, batch)


class Unfrozen(Teacher):
    def loss(self, model, batch):
        model.teacher.requires_grad_(self.step >= 3)
        return Hazard.loss(self, model, batch)


class FrozenForAMoment(Hazard):
    """Makes a reference pass after the training one, as DPO does with its adapter disabled."""

    def loss(self, model, batch):
        means = super().loss(model, batch)
        model.requires_grad_(False)
        with torch.no_grad():
            model(batch[0])
        model.requires_grad_(True)
        return means


class InferringFirst(Hazard):
    def loss(self, model, batch):
        with torch.inference_mode():
            model(batch[0])
        return super().loss(model, batch)


class Shared(Hazard):
    def loss(self, model, batch):
        model.gain.detach().numpy()
        return super().loss(model, batch)


class Assigned(Hazard):
    """It writes only on a step that skips the full checks."""

    def loss(self, model, batch):
        if self.step == 7:
            model.gain.data = torch.full_like(model.gain, 0.5)
        return super().loss(model, batch)


class Shrinking(nn.Linear):
    def forward(self, x):
        if self.training:
            self.weight.data.mul_(0.9)
        return super().forward(x)


class WrittenInBlock(Hazard):
    block = staticmethod(lambda: Shrinking(6, 6))


class Renormed(Hazard):
    """torch's own module writes to the rows that a batch looks up."""

    def model(self):
        model = super().model()
        model.table = randomise(nn.Embedding(28, 2, max_norm=0.1))
        return model

    def loss(self, model, batch):
        return {"loss": functional.mse_loss(model(batch[0]) + model.table(batch[2]), batch[1])}


class Merging(nn.Linear):
    """As loralib's layer does, it adds its update to its frozen weight while it is evaluated."""

    def __init__(self):
        super().__init__(6, 6)
        self.weight.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.ones(1, 6)), nn.Parameter(torch.ones(6, 1))
        self.merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.down.T @ self.up.T)


class Lora(Hazard):
    block = Merging


# Hooks


def mask(gradient):
    return gradient * (torch.arange(gradient.shape[-1], device=gradient.device) % 2)


class Hooked(Hazard):
    def model(self):
        model = super().model()
        model.gain.register_hook(mask)
        model.blocks[0].weight.register_hook(mask)
        model.blocks[1].register_full_backward_hook(lambda _, given, out: (2 * given[0],))
        return model


class HookedAfterAccumulation(Hazard):
    def model(self):
        model = super().model()
        hook = lambda weight: setattr(weight, "grad", mask(weight.grad))  # noqa: E731
        model.blocks[0].weight.register_post_accumulate_grad_hook(hook)
        return model


class HookedLate(Hazard):
    def loss(self, model, batch):
        if self.step == 2 and model.training:
            model.blocks[0].weight.register_hook(mask)
        return super().loss(model, batch)


class HookedOnNode(Hazard):
    def model(self):
        model = super().model()
        self.node = torch.autograd.graph.get_gradient_edge(model.gain).node
        self.node.register_prehook(lambda gradients: (mask(gradients[0]),))
        return model


# Weights that are used in unusual places


class Logged(Hazard):
    def loss(self, model, batch):
        size = sum(parameter.detach().float().square().sum() for parameter in model.parameters())
        return {**super().loss(model, batch), "size": size}


class LoggedAsNumber(Hazard):
    def loss(self, model, batch):
        size = sum(
            parameter.detach().float().square().sum().item() for parameter in model.parameters()
        )
        return {**super().loss(model, batch), "size": size}


class Penalised(Hazard):
    def loss(self, model, batch):
        penalty = sum(parameter.float().square().sum() for parameter in model.blocks.parameters())
        return {"loss": super().loss(model, batch)["loss"] + 0.1 * penalty}


class Remembered(Hazard):
    def model(self):
        model = super().model()
        self.gain = [model.gain]
        return model

    def loss(self, model, batch):
        return {"loss": super().loss(model, batch)["loss"] + self.gain[0].float().sum()}


class Substituted(Hazard):
    def loss(self, model, batch):
        other = {"blocks.0.weight": torch.eye(6, device=batch[0].device)}
        output = functional_call(model, other, batch[0]) + model(batch[0])
        return {"loss": functional.mse_loss(output, batch[1])}


class Transposing(nn.Linear):
    def forward(self, x):
        left, right = self.weight.T, (1 - self.weight)[:, :6]
        return torch.tanh(x @ left) @ right + self.bias


class Viewed(Hazard):
    block = staticmethod(lambda: Transposing(6, 6))


class Copied(Hazard):
    def loss(self, model, batch):
        with torch.no_grad():
            target = copy.deepcopy(model)(batch[0])
        return {"loss": functional.mse_loss(model(batch[0]), batch[1] + target)}


class Strided(Hazard):
    """A linear layer gets a transposed input, which transposes its weight's gradient too."""

    def loss(self, model, batch):
        hidden = model.first(batch[0]).unsqueeze(2).expand(-1, -1, 3).contiguous().transpose(1, 2)
        output = model.last(model.blocks[1](hidden) * model.blocks[0](hidden)).mean(1)
        return {"loss": functional.mse_loss(output * model.gain, batch[1])}


class SlopePenalty(Hazard):
    @torch.enable_grad()
    def loss(self, model, batch):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return {"loss": (slope - 1).square().mean() + super().loss(model, batch)["loss"]}


class Spectral(Hazard):
    block = staticmethod(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)))


class Router(nn.Linear):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


class Routed(Hazard):
    block = staticmethod(lambda: Router(6, 6))


class InferringAndFreezing(Hazard):
    def loss(self, model, batch):
        with torch.inference_mode():
            model(batch[0])
        model.requires_grad_(False).requires_grad_(True)
        return super().loss(model, batch)


class Swapped(Hazard):
    """The batch decides the order of two blocks of one size."""

    def loss(self, model, batch):
        x = model.first(batch[0])
        for block in model.blocks[:: 1 if batch[2][0] == 0 else -1]:
            x = block(x)
        return {"loss": functional.mse_loss(model.last(x) * model.gain, batch[1])}


class Generating(Hazard):
    """Each sample calls the model as often as its index says."""

    def predict(self, model, batch):
        x, _, lengths = batch
        for turn in range(int(lengths.max())):
            x = torch.where(turn < lengths[:, None], x + model(x).repeat(1, 2), x)
        return x

    def score(self, rows):
        return {"size": rows.square().mean()}


# What a block sees when it is recomputed


class Forgetful(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.register_buffer("factor", torch.ones(()))

    def forward(self, x, cache):
        if self.training:
            self.factor = 0.9 * self.factor
        cache.append(super().forward(x))
        return torch.tanh(sum(cache) * self.factor * random.uniform(0.5, 1.5))


class Recomputed(Hazard):
    block = Forgetful

    def loss(self, model, batch):
        x, cache = model.first(batch[0]), []
        for block in model.blocks:
            x = block(x, cache)
        return {"loss": functional.mse_loss(model.last(x) * model.gain, batch[1])}


# Modes, and state outside the parameters


class FixedNorm(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(6, 6), nn.BatchNorm1d(6))

    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


class KeepsNormFixed(Hazard):
    block = FixedNorm


class Pretrained(Hazard):
    def model(self):
        model = super().model()
        model.blocks.eval()
        return model

    def loss(self, model, batch):
        return {**super().loss(model, batch), "on": int(model.blocks[0].training)}


class LateBuffer(Hazard):
    def loss(self, model, batch):
        if not hasattr(model.last, "calls"):
            model.last.register_buffer("calls", batch[0].new_zeros(1))
        model.last.calls += 1
        return {"loss": super().loss(model, batch)["loss"] * model.last.calls}

    def export(self, model, folder):
        (folder / "calls.txt").write_text(str(model.last.calls.item()))


class Stray(Hazard):
    def __init__(self):
        super().__init__()
        self.spread = nn.Parameter(torch.zeros(()))
        self.history = {"losses": []}
        self.table = torch.ones(3)

    def model(self):
        model = super().model()
        model.last.calls = 0
        model.register_buffer("centre", torch.zeros(4))
        model.register_buffer("unsaved", torch.zeros(()), persistent=False)
        model.register_buffer("constant", torch.ones(4))
        return model

    def loss(self, model, batch):
        model.last.calls += 1
        model.unsaved += 1
        model.centre.lerp_(batch[0].mean(0), 0.5)
        loss = super().loss(model, batch)["loss"]
        self.history["losses"].append(loss.item())
        return {"loss": loss * self.spread.exp() * self.table[0]}


class Given(Line):
    """Its network is built by the config."""

    def __init__(self, net: nn.Module):
        super().__init__()
        self.net = net
        self.calls = 0

    def model(self):
        return self.net

    def loss(self, model, batch):
        self.calls += model.training
        return super().loss(model, batch)

    def export(self, model, folder):
        assert self.net is model and self.calls and type(model[0].weight) is nn.Parameter
        torch.save(model.state_dict(), folder / "whole.pt")


# Evaluation that fails, or that uses collectives


class Failing(Hazard):
    """`where` raises on rank 1 or, for `score`, on rank 0."""

    def __init__(self, where=None):
        super().__init__()
        self.where = where

    def fail(self, where, now=True):
        if self.where == where and now:
            raise ZeroDivisionError(f"in {where}")

    def collate(self, samples):
        self.fail("collate", self.step == 5 and os.environ.get("RANK") == "1")
        return super().collate(samples)

    def predict(self, model, batch):
        hidden = model.blocks[0](model.first(batch[0]))
        self.fail("predict", 4 in batch[2])
        return model.blocks[1](hidden)

    def score(self, rows):
        self.fail("score")
        return {"size": rows.square().mean()}


class Scored(Hazard):
    def predict(self, model, batch):
        return model(batch[0]), batch[1]

    def score(self, rows):
        from torchmetrics import SumMetric

        total = SumMetric()
        total.update(torch.ones(len(rows[0])))
        return {"rows": total.compute()}

    def export(self, model, folder):
        torch.distributed.barrier()
        (folder / "exported").touch()


class SlopeInEvaluation(Hazard):
    def loss(self, model, batch):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return {"loss": slope.square().mean() + super().loss(model, batch)["loss"]}


class Encoder(Line):
    def model(self):
        layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
        return randomise(nn.Sequential(nn.Linear(4, 4), nn.TransformerEncoder(layer, 1)))

    def train_data(self):
        x = torch.randn(28, 3, 4, generator=torch.Generator().manual_seed(0))
        return TensorDataset(x, x.flip(1), torch.arange(28))

    eval_data = train_data
