from . import models, networks
from .errors import ModelError
from .history import History
from .policy import Policy
from .tracing.declaration import experiment
from .evaluation import evaluate
from .loss import SequentialPCE
