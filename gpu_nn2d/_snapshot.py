"""Runs a model and leaves no trace on it."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Restore the modules' attributes, parameters and buffers on exit, and the global random generators.

    Lists, dicts and sets are restored one level deep. Other objects that a module holds are not.
    """
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        undo.enter_context(torch.random.fork_rng(devices, device_type="cuda"))

        for parameter in model.parameters():
            undo.callback(_restore_values, parameter, parameter.detach().clone())
        copies: dict[int, Tensor] = {}
        for module in model.modules():
            state = vars(module)
            for container in (state, *state.values()):
                if isinstance(container, (list, dict, set)) and container is not module._parameters:
                    undo.callback(_refill, container, container.copy())
            # The model works on copies, since a pending backward pass may have saved the originals.
            for store in (state, module._buffers):
                for name, value in store.items():
                    if isinstance(value, Tensor):
                        store[name] = copies.setdefault(id(value), value.detach().clone())
        # `fully_shard` leaves the outermost module's parameters gathered, and must be told to undo that.
        fsdp = sys.modules.get("torch.distributed.fsdp")
        for module in model.modules():
            if fsdp is not None and isinstance(module, fsdp.FSDPModule):
                undo.callback(module.reshard)
        yield


def _restore_values(parameter: Tensor, values: Tensor) -> None:
    with torch.inference_mode(parameter.is_inference()):
        parameter.data.copy_(values)  # `.data` leaves the version counter alone


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(contents)
    else:
        container.update(contents)
