import pytest
import torch

# Test tensors are small, so a second thread only adds waiting.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
