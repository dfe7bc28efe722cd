"""Recipes that are more than one loss, and a plain loop for them that shares no code with ours."""

import itertools
import math
import warnings
from functools import cache
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from launcher import Recipe, after_step, gather, phase
from tests.recipes import randomise
from tests.support.plain import OPTIMIZERS

WIDTH, DECAY = 5, 0.7


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return x + super().forward(x).tanh()


class Stack(nn.Module):
    def __init__(self, outputs=WIDTH, layer=Layer):
        super().__init__()
        self.layers = nn.ModuleList([layer(), layer()])
        self.head = nn.Linear(WIDTH, outputs)

    def forward(self, x, *more):
        for layer in self.layers:
            x = layer(x, *more)
        return self.head(x)


class Research(Recipe):
    """23 samples in batches of 7. `PHASES` repeats the `@phase` decorators, for the plain loop."""

    PHASES = (("loss", "", 1),)

    def __init__(self, poison=None):
        self.poison = poison

    def train_data(self):
        x, y = torch.randn(2, 23, WIDTH, generator=torch.Generator().manual_seed(1))
        return TensorDataset(x, y + x.roll(1, 1), torch.arange(23))

    def eval_data(self):
        return TensorDataset(*(tensor[:7] for tensor in self.train_data().tensors))

    def model(self):
        return randomise(Stack())

    def poisoned(self, loss, index):
        """On step `poison`, the gradient of the micro-batch that has sample 11 is not finite."""
        return loss * math.inf if self.step == self.poison and 11 in index else loss

    def loss(self, model, batch):
        x, y, index = batch
        return self.poisoned(functional.mse_loss(model(x).float(), y), index)

    def whole_loss(self, method, model, batch):
        return getattr(self, method)(model, batch)

    def then(self, model):
        pass


class Duel(Research):
    """Two phases, of which each runs the other's network, with a penalty and a clamp."""

    PHASES = (("judge", "critic", 1), ("fool", "maker", 2))

    def model(self):
        return randomise(nn.ModuleDict({"maker": Stack(), "critic": Stack(1)}))

    @phase("critic")
    def judge(self, model, batch):
        noise, real, index = batch
        real = real.clone().requires_grad_()
        scores = model.critic(real).float()
        (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
        fooled = functional.softplus(model.critic(model.maker(noise)).float()).mean()
        loss = fooled + functional.softplus(-scores).mean() + 0.3 * slope.square().mean()
        return self.poisoned(loss, index)

    @phase("maker", every=2)
    def fool(self, model, batch):
        return functional.softplus(-model.critic(model.maker(batch[0])).float()).mean()

    @after_step("critic.head")
    def then(self, model):
        model.critic.head.weight.clamp_(-0.3, 0.3)

    def loss(self, model, batch):
        return functional.mse_loss(model.maker(batch[0]).float(), batch[1])


class Routed(nn.Module):
    """Expert 2 sees sample 12 alone, 3 sees none, and the rest are called in the batch's order."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, 1)
        self.experts = nn.ModuleList(Layer() for _ in range(4))

    def forward(self, x, index):
        routes, y = torch.where(index == 12, 2, index // 2 % 2), torch.zeros_like(x).float()
        for number in dict.fromkeys(routes.tolist()):
            chosen = routes == number
            y[chosen] = self.experts[number](x[chosen]).float()
        return y * self.gate(x).sigmoid()


class Experts(Research):
    """Routed experts, a block that every third step drops, and freezing by two ways."""

    def model(self):
        model = Stack(layer=Routed)
        model.dropped = nn.ModuleList([Layer()])
        model.rare = nn.Parameter(torch.zeros(()))
        return randomise(model)

    def loss(self, model, batch):
        x, y, index = batch
        model.head.weight.requires_grad_(self.step > 3)
        out = model(x, index)
        out = model.dropped[0](out) if self.step % 3 else out
        return self.poisoned(functional.mse_loss(out.float(), y), index)

    @after_step("layers.0.gate")
    def then(self, model):
        if self.step in (4, 7):
            model.layers[0].gate.requires_grad_(self.step == 7)


class Coupled(Research):
    """A contrastive loss with a learnt temperature, beside an ordinary mean."""

    def model(self):
        model = nn.ModuleDict({"see": Stack(), "read": Stack()})
        model.scale = nn.Parameter(torch.zeros(1))
        return randomise(model)

    def loss(self, model, batch):
        x, y, index = batch
        seen, read = (functional.normalize(t.float()) for t in (model.see(x), model.read(y)))
        rows, columns, order = gather(seen, read, index)
        assert (order.diff() == 1).all()
        places = torch.arange(len(rows), device=rows.device)
        coupled = functional.cross_entropy(3 * model.scale.exp() * rows @ columns.T, places)
        return self.poisoned(coupled + (seen - y).square().mean(), index)


class Centred(Research):
    """Each micro-batch's own rows meet the gathered ones, so every pass has its own function."""

    def loss(self, model, batch):
        x, y, index = batch
        out = model(x + 0).float()
        whole = gather(out)
        x.add_(1)  # a pass that is repeated must not see this
        return self.poisoned(functional.mse_loss(out - 2 * whole.mean(0).tanh(), y), index)

    def whole_loss(self, method, model, batch):
        return self.loss(model, [tensor.clone() for tensor in batch])


class Counted(Research):
    """Two means over different numbers of items, of which one is often none."""

    def model(self):
        model = Stack()
        model.side_branch = nn.ModuleList([Layer()])  # a block that only one of the means reaches
        return randomise(model)

    def weight(self, batch):
        return {"values": (batch[1] > 0).sum(), "rows": (batch[2] % 3 == 0).sum()}

    def loss(self, model, batch):
        x, y, index = batch
        out = model(x)
        values = self.poisoned((out.float() - y).square()[y > 0].mean(), index)
        distances = (model.side_branch[0](out).float() - y).square()[index % 3 == 0].sqrt()
        return {"values": values, "rows": 0.5 * distances.mean()}

    def whole_loss(self, method, model, batch):
        return sum(self.loss(model, batch).values())


class CountedInPhases(Counted):
    """The second phase has nothing to count in some micro-batches, where its mean is 0 / 0."""

    PHASES = (("first", "layers", 1), ("second", "head", 1))

    def model(self):
        return randomise(Stack())

    def loss(self, model, batch):
        return self.first(model, batch) | self.second(model, batch)

    @phase("layers")
    def first(self, model, batch):
        x, y, index = batch
        return {"values": self.poisoned((model(x).float() - y).square()[y > 0].mean(), index)}

    @phase("head")
    def second(self, model, batch):
        is_counted = batch[2] % 3 == 0
        errors = (model(batch[0]).float() - batch[1]).square().mean(1)
        return {"rows": (errors * is_counted).sum() / is_counted.sum()}

    def whole_loss(self, method, model, batch):
        return sum(getattr(self, method)(model, batch).values())


class Taught(Research):
    """A frozen block follows a trained one, by way of `load_state_dict`."""

    def model(self):
        model = super().model()
        model.layers[1].requires_grad_(False)
        return model

    @after_step("layers")
    def then(self, model):
        own, old = (layer.state_dict() for layer in model.layers)
        model.layers[1].load_state_dict({key: old[key].lerp(own[key], 0.1) for key in own})


def by_setting(name):
    kind, options = OPTIMIZERS[name]
    return lambda method, named: [kind(named.values(), **options)]


@cache
def plain_research(recipe_class, make_optimizers, poison=2, steps=9):
    """`make_optimizers` is given a phase's method, and its parameters by name."""
    recipe = recipe_class(poison)
    model, data = recipe.model(), recipe.train_data()
    initial = {name: p.detach().clone() for name, p in model.named_parameters()}
    average, rows, phases = dict(initial), [], []
    for method, prefix, every in recipe.PHASES:
        named = {name: p for name, p in model.named_parameters() if name.startswith(prefix)}
        phases.append((method, every, named, make_optimizers(method, named)))
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(o, lambda n: min((n + 1) / 2, 1 - (n - 2) / (steps - 2)))
        for *_, optimizers in phases
        for o in optimizers
    ]
    batches = itertools.cycle(torch.arange(len(data)).split(7))
    for recipe.step in range(1, steps + 1):
        batch, row, has_moved = data[next(batches)], {}, False
        for method, every, named, optimizers in phases:
            if recipe.step % every:
                continue
            model.zero_grad()
            (loss := recipe.whole_loss(method, model, batch)).backward()
            norm = float(nn.utils.clip_grad_norm_(named.values(), 0.5))
            prefix = "" if method == "loss" else f"{method}_"
            row |= {f"{prefix}loss": loss.item(), f"{prefix}grad_norm": norm}
            for optimizer in optimizers if math.isfinite(norm) else ():
                optimizer.step()
                has_moved = True
        rows.append(row)
        if has_moved:
            with torch.no_grad():
                recipe.then(model)
                average = {
                    n: DECAY * average[n] + (1 - DECAY) * p for n, p in model.named_parameters()
                }
            for schedule in schedules:
                with warnings.catch_warnings():  # that a phase which was not due has not stepped
                    warnings.simplefilter("ignore")
                    schedule.step()
    return SimpleNamespace(initial=initial, weights=model.state_dict(), average=average, rows=rows)
