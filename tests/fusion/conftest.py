import pytest

from gpu_nn2d._fusion import layer, lookahead


@pytest.fixture(autouse=True)
def remembered(monkeypatch):
    """Hold every decision of these tests against a new look-ahead. The list says which were remembered."""
    found = []

    def decide(module, frame):
        earlier = lookahead._remembered.get(id(module), ())
        decision = lookahead.decide(module, frame)
        assert decision == lookahead._LookAhead(frame).decision
        assert not decision.reason.startswith(lookahead.FAILED)
        found.append(any(decision is each for _, each in earlier))
        return decision

    monkeypatch.setattr(layer, "decide", decide)
    return found
