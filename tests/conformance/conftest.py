"""PyTorch's own test data, imported late because that takes seconds."""

import pytest
import torch


@pytest.fixture(scope="session")
def torch_databases():
    """`module_db` and `op_db`, each by name."""
    pytest.importorskip("expecttest")
    # The import forbids setting `torch.backends` flags from then on. Leaving this block allows it again.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db

    return {info.name: info for info in module_db}, {info.full_name: info for info in op_db}
