"""Nested plain data with tensors, as safetensors bytes. Nothing is ever pickled or unpickled."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from flight.core.weights import Weights, layout
from flight.errors import SetupError

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set}


def map_tensors(tree: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Rebuild nested containers with `change` applied to each tensor. Arrays are copied."""
    if isinstance(tree, Tensor):
        return change(tree)
    if isinstance(tree, Weights):
        return Weights(tree.layout, change(tree.flat), map_tensors(tree.buffers, change))
    if isinstance(tree, dict):
        return {key: map_tensors(value, change) for key, value in tree.items()}
    if type(tree) in _SEQUENCES.values():
        return type(tree)(map_tensors(value, change) for value in tree)
    return tree.copy() if isinstance(tree, np.ndarray) else tree


def copy_to(tree: Any, device: torch.device | str | None = None) -> Any:
    """A copy that shares no storage, by default where each tensor lies.

    It is contiguous, as it would be had it been saved and loaded.
    """
    layout = torch.contiguous_format
    return map_tensors(tree, lambda t: t.detach().to(device or t.device, copy=True, memory_format=layout))


def tensors_in(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, Weights):
        return [tree.flat, *tree.buffers.values()]
    if isinstance(tree, dict | list | tuple):
        return [t for value in (tree.values() if isinstance(tree, dict) else tree) for t in tensors_in(value)]
    return []


def count_bytes(tree: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(tree))


def encode(tree: Any) -> bytes:
    return b"".join(pieces(tree))


def pieces(tree: Any) -> list[Any]:
    """The header and each tensor's memory, which in turn make up the file.

    The library's own `save` would copy every tensor twice, and hold up all other threads while it does.
    """
    tensors: dict[str, Tensor] = {}

    def keep(tensor: Tensor) -> str:
        tensors[name := str(len(tensors))] = tensor.detach().cpu().contiguous()
        return name

    def pack(value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor):
            return {"tensor": keep(value)}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            usable = value.flags.carray and min(value.strides, default=0) >= 0  # by torch, without a copy
            return {"array": keep(torch.from_numpy(value if usable else value.copy()))}
        if isinstance(value, Weights):
            return {"weights": [value.layout.shapes, keep(value.flat), pack(value.buffers, path)]}
        if isinstance(value, Mapping):
            return {"dict": [[pack(key, path), pack(item, f"{path}/{key}")] for key, item in value.items()]}
        if type(value) in _SEQUENCES.values():
            return {type(value).__name__: [pack(item, path) for item in value]}
        raise SetupError(
            f"The {type(value).__name__} at {path or '/'} cannot be saved or sent. State and messages may hold "
            "tensors, arrays, Weights, numbers, text and None, in dicts, lists, tuples and sets."
        )

    header: dict[str, Any] = {"__metadata__": {"tree": json.dumps(pack(tree, ""))}}
    memory, end = [], 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):  # so each is aligned
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _type_name(tensor.dtype), "shape": tensor.shape, "data_offsets": offsets}
        memory.append(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
    return [_opening(header), *memory]


@cache
def _type_name(dtype: torch.dtype) -> str:
    return _header(safetensors.torch.save({"sample": torch.zeros(1, dtype=dtype)}))[0]["sample"]["dtype"]


def _opening(header: dict[str, Any]) -> bytes:
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def weights_file(tensors: dict[str, Tensor], metadata: dict[str, str]) -> bytes:
    """A plain safetensors file. The library shuffles the metadata; sorted, equal weights have one checksum."""
    content = safetensors.torch.save(tensors, metadata)
    header, end = _header(content)
    header["__metadata__"] = dict(sorted(metadata.items()))
    return b"".join([_opening(header), memoryview(content)[end:]])


def _header(content: bytes) -> tuple[dict[str, Any], int]:
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), end


def decode(content: bytes) -> Any:
    header, _ = _header(content)
    tensors = safetensors.torch.load(content)

    def unpack(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((kind, body),) = value.items()
        # Cloning aligns the memory as torch would, and some kernels' rounding depends on alignment.
        if kind == "tensor":
            return tensors.pop(body).clone()
        if kind == "array":
            return tensors.pop(body).clone().numpy()
        if kind == "weights":
            shapes, buffers = tuple((name, tuple(shape)) for name, shape in body[0]), unpack(body[2])
            return Weights(layout(shapes, tuple(buffers)), tensors.pop(body[1]).clone(), buffers)
        if kind == "dict":
            return {unpack(key): unpack(item) for key, item in body}
        return _SEQUENCES[kind](unpack(item) for item in body)

    return unpack(json.loads(header["__metadata__"]["tree"]))
