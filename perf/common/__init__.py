"""Small helpers that every command uses."""
