"""Runs a model and leaves no trace on it."""

import operator
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._backends.tracing import is_ordinary

# These are read and written through the built-in class's own methods. A subclass may refuse to be written
# to, as diffusers' configs do, or do more than store, as Hugging Face's outputs do.
_CONTAINERS = (OrderedDict, dict, list, deque, set)


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Restore the modules' attributes, parameters, gradients and buffers on exit, and the random generators.

    Lists, deques, dicts and sets are restored one level deep. Other objects that a module holds are not.
    What has not changed is not written to.
    """
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        undo.enter_context(torch.random.fork_rng(devices, device_type="cuda"))

        fsdp = sys.modules.get("torch.distributed.fsdp")
        sharded = [module for module in model.modules() if fsdp and isinstance(module, fsdp.FSDPModule)]
        for parameter in model.parameters():
            undo.callback(_restore_attribute, parameter, "requires_grad", parameter.requires_grad)
            undo.callback(_restore_attribute, parameter, "grad", parameter.grad)
            for tensor in (parameter.grad, parameter):
                if tensor is not None and not tensor.is_meta:
                    undo.callback(_restore_values, tensor, tensor.data, tensor.detach().clone())
        copies: dict[int, Tensor] = {}
        for module in model.modules():
            state = vars(module)
            for container in (state, *state.values()):
                cls = next((cls for cls in _CONTAINERS if issubclass(type(container), cls)), None)
                # `fully_shard` swaps the parameters, and keeps its own account of which are in place.
                if cls is not None and not (sharded and container is module._parameters):
                    undo.callback(_restore_container, container, cls, _contents(container, cls))
            # The model works on copies, since a pending backward pass may have saved the originals.
            for store in (state, module._buffers):
                for name, value in list(store.items()):
                    if isinstance(value, Tensor):
                        if id(value) not in copies:
                            copies[id(value)] = value.detach().clone()
                            if is_ordinary(value):  # which may carry attributes, such as a scale
                                vars(copies[id(value)]).update(vars(value))
                        undo.callback(operator.setitem, store, name, value)
                        store[name] = copies[id(value)]
        # `fully_shard` leaves the outermost module's parameters gathered, and must be told to undo that.
        for module in sharded:
            undo.callback(module.reshard)
        yield


def _restore_attribute(owner: object, name: str, value: object) -> None:
    if getattr(owner, name) is not value:
        setattr(owner, name, value)


def _restore_values(tensor: Tensor, data: Tensor, values: Tensor) -> None:
    """`data` is the tensor's memory, with a version counter of its own. `values` is what that held."""
    is_plain = is_ordinary(data) and not data.is_quantized
    with torch.inference_mode(data.is_inference()):
        if not (is_plain and torch.equal(_bytes(data), _bytes(values))):
            data.copy_(values)
        if is_plain and _location(tensor) != _location(data):  # as after `weight.data = ...`
            tensor.data = data


def _bytes(tensor: Tensor) -> Tensor:
    """As bytes, NaN equals itself, and every dtype can be compared."""
    return tensor.resolve_conj().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _location(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _contents(container: Any, cls: Any) -> list[Any]:
    """Return the elements, or a dict's keys and values in turn."""
    return list(
        chain.from_iterable(cls.items(container)) if issubclass(cls, dict) else cls.__iter__(container)
    )


def _restore_container(container: Any, cls: Any, contents: list[Any]) -> None:
    current = _contents(container, cls)
    if len(current) == len(contents) and all(map(operator.is_, current, contents)):
        return
    cls.clear(container)
    if issubclass(cls, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            cls.__setitem__(container, key, value)
    else:
        (set.update if cls is set else cls.extend)(container, contents)
