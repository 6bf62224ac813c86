from tests.kernels.conftest import seeded_and_poisoned  # noqa: F401
from tests.runtime.conftest import _unconfigured  # noqa: F401
