"""Deep Adaptive Design for ordinary Pyro models."""

from . import distributions, models, networks
from .errors import DesignWarning, ModelError
from .evaluation import Estimate, evaluate
from .fitting import fit
from .history import History
from .loss import SequentialPCE
from .policy import Policy
from .tracing.declaration import Past, experiment

__all__ = [
    "DesignWarning",
    "Estimate",
    "History",
    "ModelError",
    "Past",
    "Policy",
    "SequentialPCE",
    "distributions",
    "evaluate",
    "experiment",
    "fit",
    "models",
    "networks",
]
