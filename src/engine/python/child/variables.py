"""A module's parameters and buffers, and their places in the memory shared with the worker."""

from __future__ import annotations

import mmap

import torch
from torch import Tensor, nn

from .channel import Json, Mistake

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64)
INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Variable:
    """The shards hold float32: two for a complex number, and one for each byte of an integer."""

    weight: Tensor
    output: Tensor

    def __init__(self, name: str, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            raise Mistake(f"{name} has no shape yet; in model(), pass one batch through the lazy layers")
        if tensor.dtype not in FLOATS + INTEGERS or tensor.layout != torch.strided or tensor.is_meta:
            raise Mistake(
                f"{name} is a {tensor.layout} tensor of {tensor.dtype} on {tensor.device}, which gradwell "
                "cannot store; convert it, or if it is constant make it a plain attribute"
            )
        self.name, self.tensor = name, tensor
        self.is_buffer = not isinstance(tensor, nn.Parameter)
        self.is_frozen = self.is_view = self.has_alias = False
        self.first_form = (tensor.shape, tensor.dtype)
        self.keys: list[str] = []
        self.places: list[tuple[nn.Module, str]] = []

    def describe(self) -> Json:
        return {
            "name": self.name,
            "shape": self.tensor.shape,
            "torch": {"dtype": str(self.tensor.dtype).removeprefix("torch."), "keys": self.keys},
            "is_buffer": self.is_buffer,
            "requires_grad": self.tensor.requires_grad,
        }

    def bind(self, weight: Tensor, output: Tensor | None) -> None:
        """Leaves the first values in `weight`. Without an `output` it is frozen."""
        self.weight, self.is_frozen, tensor = weight, output is None, self.tensor
        write(tensor, weight)
        if output is not None:
            self.output = output
        if not self.is_buffer:
            tensor.requires_grad_(not self.is_frozen)
            is_plain = tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()
            # An alias would stay behind on the old memory.
            self.is_view = is_plain and not self.has_alias
            self.load()

    def current(self) -> Tensor | None:
        """A pass may have assigned a buffer anew. `None` if it is a cache that has changed its shape."""
        module, attribute = self.places[0]
        tensor = getattr(module, attribute, None) if self.is_buffer else self.tensor
        if tensor is not None and (tensor.shape, tensor.dtype) == self.first_form:
            return tensor
        if self.keys:
            raise Mistake(
                f"a pass changed the shape or type of the buffer {self.name}; make the first pass in model(), "
                "or if it is a cache, register it with persistent=False"
            )
        return None

    def load(self) -> None:
        tensor = self.tensor
        if self.is_view:
            if tensor.data_ptr() != self.weight.data_ptr():
                tensor.data = self.weight.view(tensor.shape)
        elif self.current() is not None and tensor.numel():
            if self.is_buffer:
                # An expanded buffer cannot be written to.
                if 0 in tensor.stride():
                    tensor.data = tensor.data.contiguous()
                for module, attribute in self.places:
                    module._buffers[attribute] = tensor
            tensor.detach().copy_(decode(self.weight, tensor), non_blocking=True)


def write(tensor: Tensor, out: Tensor) -> None:
    tensor = tensor.detach().to_dense()
    if tensor.dtype in INTEGERS:
        tensor = tensor.flatten().contiguous().view(torch.uint8)
    elif tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    out.view(tensor.shape).copy_(tensor, non_blocking=True)


def decode(floats: Tensor, like: Tensor) -> Tensor:
    if like.dtype in INTEGERS:
        floats = floats.to(torch.uint8).view(like.dtype)
    elif like.is_complex():
        floats = torch.view_as_complex(floats.view(-1, 2))
    return floats.view(like.shape)


def memory_of_attributes(model: nn.Module) -> set[int]:
    """Where the tensors lie that are neither parameters nor buffers, as `self.tied = self.layer.weight.t()`."""
    values = (value for module in model.modules() for value in vars(module).values())
    items = (item for value in values for item in (value if isinstance(value, (list, tuple)) else [value]))
    plain = (item for item in items if type(item) is Tensor and item.layout == torch.strided)
    return {tensor.untyped_storage().data_ptr() for tensor in plain}


def find_variables(model: nn.Module) -> list[Variable]:
    """Tied ones once, in the order of the modules."""
    found: dict[int, Variable] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is not None:
                name = f"{prefix}.{attribute}" if prefix else attribute
                found.setdefault(id(tensor), Variable(name, tensor)).places.append((module, attribute))
    for key, value in model.state_dict(keep_vars=True).items():
        if id(value) not in found:
            raise Mistake(f"state_dict() has {key}, which is neither a parameter nor a buffer; make it a buffer")
        found[id(value)].keys.append(key)
    starts: dict[int, Variable] = {}
    aliased = memory_of_attributes(model)
    for variable in found.values():
        variable.has_alias = variable.tensor.untyped_storage().data_ptr() in aliased
        variable.name = variable.keys[0] if variable.keys else variable.name
        other = starts.setdefault(variable.tensor.data_ptr(), variable)
        is_trained = variable.tensor.requires_grad or other.tensor.requires_grad
        if other is not variable and is_trained and variable.tensor.numel():
            raise Mistake(
                f"{other.name} and {variable.name} share memory but are two tensors; "
                "tie weights by assigning the parameter itself, as in head.weight = embedding.weight"
            )
    return list(found.values())


def map_floats(descriptor: int, device: torch.device) -> Tensor:
    floats = torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.float32)
    if device.type == "cuda":
        # Pinned, so that copies run at the speed of the bus and beside the kernels.
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(floats.data_ptr(), 4 * len(floats), 0))
    return floats
