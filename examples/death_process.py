"""The death process: when to count the infected, four times over."""

import pyro_dad as dad

model = dad.models.death_process()
policy = dad.fit(model, T=4, seconds=60)
comparison = dad.compare(model, policy, baselines=["random", "fixed", "greedy"])
print(comparison)
comparison.plot().savefig("death_process.png")
