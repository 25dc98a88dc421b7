"""A CUDA graph's rules, on CPUs: a capture runs nothing, and a replay runs the same operations on the same memory."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from baton.actors.rollout.engines.decoding.graph_proof import as_if_capturing


def capture(one_pass):
    """A `Capture`. No Python of the pass runs in a replay, so whatever the pass took from the host stays as it was."""
    with as_if_capturing(), _Recorder() as recorder:
        try:
            output = one_pass()
        finally:
            operations = recorder.operations[:]
            for tensor, before in reversed(recorder.overwritten[:]):
                tensor.copy_(before)

    def replay():
        made = {}
        for operation, arguments, results in operations:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: made.get(id(tensor), tensor), arguments)
            made.update(zip(map(id, results), _tensors(operation(*args, **kwargs))))
        return output.copy_(made[id(output)])

    return replay


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class _Recorder(TorchDispatchMode):
    """A tensor made from Python values counts as the host's, and every other as the device's."""

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []
        self._made, self._on_host = {}, {}  # by id, and kept so that no id is used twice

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = _tensors((args, kwargs))
        from_host = [tensor for tensor in inputs if id(tensor) in self._on_host]
        if operation is torch.ops.aten.lift_fresh.default or (inputs and len(from_host) == len(inputs)):
            result = operation(*args, **kwargs)
            self._on_host |= {id(tensor): tensor for tensor in _tensors(result)}
            return result
        if any(tensor.dim() for tensor in from_host):
            raise RuntimeError(f"{operation} copies from the host")
        is_integer_index = operation is torch.ops.aten.index.Tensor and all(t.dtype != torch.bool for t in inputs[1:])
        if torch.Tag.dynamic_output_shape in operation.tags and not is_integer_index:
            raise RuntimeError(f"the shape that {operation} gives depends on values")
        for value, declared in zip(args, operation._schema.arguments):
            if declared.alias_info and declared.alias_info.is_write:
                self.overwritten += [(tensor, tensor.clone()) for tensor in _tensors(value)]
        # An alias stays with the memory, as a graph does, even if the tensor's `data` is replaced.
        held = tree_map_only(torch.Tensor, lambda t: t if id(t) in self._made else t.detach(), (args, kwargs))
        result = operation(*held[0], **held[1])
        if isinstance(result, bool | int | float):
            raise RuntimeError(f"{operation} waits for the device")
        self._made |= {id(tensor): tensor for tensor in _tensors(result)}
        self.operations.append((operation, held, _tensors(result)))
        return result
