"""An adaptive test: 15 questions from a calibrated bank of 200, none asked twice."""

import pyro
import pyro.distributions as dist
import torch

import pyro_dad as dad

torch.manual_seed(0)
discrimination, difficulty = dist.LogNormal(0.3, 0.4).sample((200,)), dist.Normal(0.0, 1.3).sample((200,))


@dad.experiment(design="item", outcome="correct", max_uses=1)
def model():
    ability = pyro.sample("ability", dist.Normal(0.0, 1.0))
    item = pyro.sample("item", dist.Categorical(torch.ones(200)))
    pyro.sample("correct", dist.Bernoulli(logits=discrimination[item] * (ability - difficulty[item])))


policy = dad.fit(model, T=15, seconds=90)
print(dad.compare(model, policy, baselines=["random", "greedy"]))

run = dad.Run(policy)
while not run.done:
    item = run.propose()["item"]
    correct = torch.sigmoid(discrimination[item] * (1.2 - difficulty[item])).bernoulli()  # an ability of 1.2
    print(f"Item {item:3d}, of difficulty {difficulty[item]:5.2f}: {'right' if correct else 'wrong'}")
    run.record({"correct": correct})
print(dad.posterior(model, run.history).summary())
