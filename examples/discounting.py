"""Delay discounting: which questions does the policy ask, and how does it compare with the usual methods?"""

import pyro_dad as dad

model = dad.models.discounting()
policy = dad.fit(model, T=20, seconds=120)
comparison = dad.compare(model, policy, baselines=["random", "kirby", "frye", "greedy"])
print(comparison)
comparison.plot().savefig("discounting.png")
