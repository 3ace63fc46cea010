"""Deep Adaptive Design for ordinary Pyro models."""

from . import baselines, distributions, models, networks
from .comparison import Comparison, compare
from .errors import DesignWarning, ModelError
from .evaluation import Estimate, evaluate
from .fitting import fit
from .history import History
from .live import Run
from .loss import SequentialPCE
from .oed import oed_model
from .policy import Policy
from .reading import read_trials
from .readout import Posterior, history_model, posterior
from .storage import load
from .tracing.declaration import Past, experiment

__all__ = [
    "Comparison",
    "DesignWarning",
    "Estimate",
    "History",
    "ModelError",
    "Past",
    "Policy",
    "Posterior",
    "Run",
    "SequentialPCE",
    "baselines",
    "compare",
    "distributions",
    "evaluate",
    "experiment",
    "fit",
    "history_model",
    "load",
    "models",
    "networks",
    "oed_model",
    "posterior",
    "read_trials",
]
