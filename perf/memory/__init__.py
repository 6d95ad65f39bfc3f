"""`python -m perf saved-memory`: counts the bytes that a model keeps for backward, stock against fused."""
