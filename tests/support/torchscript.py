"""TorchScript's two entry points, which torch 2.16 no longer has. There the test is skipped."""

import pytest
import torch


def script(*arguments, **options):
    return _entry_point("script")(*arguments, **options)


def trace(*arguments, **options):
    return _entry_point("trace")(*arguments, **options)


def _entry_point(name):
    return getattr(torch.jit, name, None) or pytest.skip(f"this torch has no jit.{name}")
