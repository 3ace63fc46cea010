"""A network of your own, trained by an SVI loop of your own."""

import pyro
import torch
from pyro.infer import SVI
from torch import nn

import pyro_dad as dad


class Lstm(dad.networks.DesignNetwork):
    def build(self, sizes):
        self.cell = nn.LSTMCell(sizes.design + sizes.outcome, 48)
        self.head = nn.Linear(48, sizes.design)

    def start(self, n):
        return torch.zeros(n, 48), torch.zeros(n, 48)

    def propose(self, state, t):
        return self.head(state[0])

    def update(self, state, x, y, t):
        return self.cell(torch.cat([x, y], 1), state)


model = dad.models.location_finding(sources=1, dim=1)
policy = dad.Policy(model, T=5, network=Lstm())
optim = pyro.optim.ExponentialLR({"optimizer": torch.optim.Adam, "optim_args": {"lr": 1e-2}, "gamma": 0.995})
svi = SVI(model, policy, optim, loss=dad.SequentialPCE(T=5))
for _ in range(500):
    svi.step()
    optim.step()
print(dad.evaluate(model, policy))
