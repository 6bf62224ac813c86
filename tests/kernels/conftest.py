import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_poisoned():
    """Fresh tensors start as NaN or the largest integer, so that an unwritten one shows."""
    torch.manual_seed(0)
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)
