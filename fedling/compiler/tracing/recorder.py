"""Records the ATen operators that torch runs, beneath autograd and on real tensors."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map_only

from fedling.compiler.errors import Unsupported
from fedling.compiler.trace import Call, Ref, Shape
from fedling.compiler.tracing.layers import Layers
from fedling.compiler.tracing.memory import Memory, dtype_name
from fedling.compiler.tracing.noise import RANDOM_OPERATORS, EagerMode, is_random
from fedling.plan import ports
from fedling.plan.format import Noise

READS_VALUES = (
    "reads a tensor's values into Python (as `if`, .item() and .numpy() do), "
    "and a plan must do the same work for every batch"
)

# These make a view that `Memory` can work out from its strides, if it is ever read.
_BARE_VIEWS = frozenset({"as_strided", "as_strided_", "unfold", "diagonal"})


class Recorder(EagerMode):
    """Records an operator that is `known`, and otherwise what torch decomposes it into."""

    def __init__(self, layers: Layers, known: Container[str], training: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []
        self.inputs: dict[str, Ref] = {}
        self.noise: list[Noise] = []
        self.memory = Memory(self._record_one)
        self.failed_layer: str | None = None
        self._layers = layers
        self._known = known
        self._training = training
        self._decomposing: list[str] = []

    def declare(self, port: str, tensor: Tensor, read_only_because: str | None = None) -> None:
        self.inputs[port] = Ref(tuple(tensor.shape), dtype_name(tensor), varies=True)
        self.memory.bind(tensor, self.inputs[port], read_only_because)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._dispatch(func, args, kwargs or {})
        except Exception:
            # By the time a backward pass has unwound, autograd has forgotten where it was.
            self.failed_layer = self._layers.current
            raise

    def _dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = func.overloadpacket.__name__
        if name in RANDOM_OPERATORS:
            return self._random(name, args)
        if is_random(func) or "out" in kwargs:
            raise self._unknown(name)
        if name == "_assert_async":  # A plan cannot fail on a value.
            return None
        if name == "lift_fresh":  # as torch.tensor() calls it
            return self._constant(func(*args))
        ref_args, ref_kwargs = tree_map_only(Tensor, self.memory.read, (args, kwargs))
        if name in _BARE_VIEWS:
            return func(*args, **kwargs)
        if name.endswith("_") and not name.endswith("__"):
            return self._in_place(func, args, kwargs)
        if name in self._known and func.namespace == "aten":
            result = func(*args, **kwargs)
            self._record(name, ref_args, ref_kwargs, result)
            return result
        if not _varies((ref_args, ref_kwargs)):
            return tree_map_only(Tensor, self._constant, func(*args, **kwargs))
        return self._decomposed(func, args, kwargs)

    def _constant(self, tensor: Tensor) -> Tensor:
        self.memory.bind_constant(tensor)
        return tensor

    def _random(self, name: str, args: Any) -> Tensor:
        if not self._training:
            raise Unsupported(
                "draws random numbers in evaluation mode; for dropout, pass training=self.training"
            )

        def draw(noise: Noise) -> Tensor:
            with torch._C._DisableTorchDispatch():
                tensor = torch.full(noise.shape, 0.25).to(getattr(torch, noise.dtype))
                self.declare(ports.noise(len(self.noise)), tensor)
            self.noise.append(noise)
            return tensor

        with self:
            return RANDOM_OPERATORS[name](draw, *args)

    def _in_place(self, func: Any, args: Any, kwargs: Any) -> Any:
        name, target = func.overloadpacket.__name__, args[0]
        packet = getattr(torch.ops.aten, name[:-1], None)
        if packet is None:
            raise self._unknown(name)
        if torch.Tag.inplace_view in func.tags:
            with self:
                packet(*args, **kwargs)  # binds the layout that the target is about to take
            return func(*args, **kwargs)
        with self:
            value = packet(*args, **kwargs).to(target.dtype)
        self.memory.write(target, self.memory.read(value))
        return target.copy_(value)

    def _decomposed(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = func.overloadpacket.__name__
        if name in ("_local_scalar_dense", "equal", "allclose", "is_nonzero"):
            raise Unsupported(READS_VALUES)
        decompose = decomposition_table.get(func, func.decompose)
        if name in self._decomposing:
            raise self._unknown(name)
        with self._inside(name), self:
            result = decompose(*args, **kwargs)
        if result is NotImplemented:
            raise self._unknown(name)
        return result

    @contextmanager
    def _inside(self, name: str) -> Iterator[None]:
        self._decomposing.append(name)
        try:
            yield
        finally:
            self._decomposing.pop()

    def _unknown(self, name: str) -> Unsupported:
        outermost = [*self._decomposing, name][0]
        return Unsupported(f"uses torch's {outermost} operator, which the compiler lacks")

    def _record(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        varies = _varies((args, kwargs))
        refs: list[Ref | None] = []
        for tensor in result if isinstance(result, tuple | list) else [result]:
            ref = None if tensor is None else Ref(tuple(tensor.shape), dtype_name(tensor), varies)
            refs.append(ref)
            if ref:
                self.memory.bind(tensor, ref)
        self.calls.append(Call(name, args, kwargs, tuple(refs), self._layers.current))

    def _record_one(self, name: str, args: tuple[Any, ...], shape: Shape, dtype: str) -> Ref:
        ref = Ref(shape, dtype, _varies(args))
        self.calls.append(Call(name, args, {}, (ref,), self._layers.current))
        return ref


def _varies(arguments: Any) -> bool:
    return any(isinstance(leaf, Ref) and leaf.varies for leaf in tree_leaves(arguments))
