"""What one would do without a trained policy. Each baseline is a policy that `evaluate` and live runs accept."""

from .discounting import Badapted, Frye, Kirby
from .given import Listed, Rule
from .greedy import Greedy
from .plain import Fixed, Random
from .seqbed import SeqBED
from .variational import Variational

__all__ = ["Badapted", "Fixed", "Frye", "Greedy", "Kirby", "Listed", "Random", "Rule", "SeqBED", "Variational"]
