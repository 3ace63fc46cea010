"""Models from five fields that the defaults were not tuned on, each written as a new user might."""

import pyro
import pyro.distributions as dist
import torch

import pyro_dad as dad


@dad.experiment(design="substrate", outcome="rate")
def enzyme_kinetics():
    """Michaelis-Menten, with a constant that is uncertain over decades."""
    v_max = pyro.sample("v_max", dist.Gamma(4.0, 0.04))
    k_m = pyro.sample("k_m", dist.LogNormal(-9.0, 2.0))
    substrate = pyro.sample(
        "substrate", dist.TransformedDistribution(dist.Uniform(-16.0, -3.0), dist.transforms.ExpTransform())
    )
    pyro.sample("rate", dist.StudentT(4.0, v_max * substrate / (k_m + substrate), 4.0))


@dad.experiment(design="dilution", outcome="plaques")
def plaque_assay():
    """Counts at a chosen tenfold dilution. A crowded plate saturates."""
    log_titre = pyro.sample("log_titre", dist.Uniform(2.0, 9.0))
    dilution = pyro.sample("dilution", dist.Categorical(torch.ones(10)))
    expected = 10 ** (log_titre - dilution)
    pyro.sample("plaques", dist.Poisson(0.05 + 200 * expected / (200 + expected)))


@dad.experiment(design="prices", outcome="choice")
def pricing():
    """A customer picks one of two products, or neither."""
    with pyro.plate("products", 2):
        worth = pyro.sample("worth", dist.Normal(30.0, 10.0))
    sensitivity = pyro.sample("sensitivity", dist.LogNormal(-0.7, 0.4))
    prices = pyro.sample("prices", dist.Uniform(0.0, 70.0).expand([2]).to_event(1))
    pyro.sample("choice", dist.Categorical(logits=torch.cat([sensitivity * (worth - prices), torch.zeros(1)])))


@dad.experiment(design="stress", outcome="hours")
def fatigue_testing():
    """Time to failure under stress. A test is stopped after 1,000 hours, and none is timed below one."""
    limit = pyro.sample("limit", dist.Normal(300.0, 60.0))
    exponent = pyro.sample("exponent", dist.Uniform(8.0, 16.0))
    stress = pyro.sample("stress", dist.Uniform(100.0, 700.0))
    life = dist.LogNormal(6.0 - exponent * (stress / limit.abs()).log(), 0.5)
    pyro.sample("hours", dad.distributions.Censored(life, low=1.0, high=1000.0))


@dad.experiment(design="lag", outcome="recalled")
def forgetting():
    """Words recalled out of ten, under one of two rival laws."""
    power_law = pyro.sample("power_law", dist.Bernoulli(0.5))
    start, decay = pyro.sample("start", dist.Beta(8.0, 1.5)), pyro.sample("decay", dist.LogNormal(-1.5, 1.2))
    lag = pyro.sample("lag", dist.Uniform(0.0, 100.0))
    kept = torch.where(power_law > 0, (1 + lag) ** -decay, torch.exp(-decay * lag))
    pyro.sample("recalled", dist.Binomial(10, start * kept))


TRIALS = {enzyme_kinetics: 6, plaque_assay: 3, pricing: 10, fatigue_testing: 5, forgetting: 6}

if __name__ == "__main__":
    print("| Model | T | Fit | Policy | Fixed |\n|---|---|---|---|---|")
    for model, T in TRIALS.items():
        policy = dad.fit(model, T, seed=0, progress=False)
        found = dad.compare(model, policy, ["fixed"], seed=0, progress=False)
        cells = [f"{entry.lower:.3f} ± {entry.lower_se:.3f}" for entry in found.values()]
        print("|", " | ".join([model.__name__, str(T), f"{policy.training_seconds:.0f} s", *cells]), "|", flush=True)
