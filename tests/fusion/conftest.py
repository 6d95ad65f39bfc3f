import pytest

from gpu_nn2d._fusion import forward
from gpu_nn2d._fusion.lookahead import decision


@pytest.fixture(autouse=True)
def remembered(monkeypatch):
    """Compare every decision of these tests with a new look-ahead. The list says which were remembered."""
    found = []

    def decide(module, frame):
        earlier = decision._remembered.get((id(module), module.training), ())
        decided = decision.decide(module, frame)
        assert not decided.reason.startswith(decision.FAILED)
        assert decided == decision.look_ahead(frame)[0]
        found.append(any(decided is old for _, old in earlier))
        return decided

    monkeypatch.setattr(forward, "decide", decide)
    return found
