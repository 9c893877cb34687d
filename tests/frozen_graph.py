"""A stand-in on the CPU for a CUDA graph. It freezes Python as the real one does, and refuses what that refuses."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from opreg.patching import routing
from opreg.patching.generation import graph

aten = torch.ops.aten
WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def waits_for_values(op, args):
    if op.overloadpacket in (aten.index, aten.index_put_, aten.index_put):
        is_masked_fill = len(args) > 2 and args[2].ndim == 0 and len(args[1]) == 1
        return not is_masked_fill and any(index is not None and index.dtype == torch.bool for index in args[1])
    return not WAITS.isdisjoint(op.tags)


class Tape(TorchDispatchMode):
    """Records torch's operators with their very tensors. A capture runs nothing, so `undo` takes back their writes."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):  # only inference mode shows these
            with self:
                return op.decompose(*args, **kwargs)
        if waits_for_values(op, args):
            raise RuntimeError(f"{op} is not permitted when a stream is capturing")
        named = dict(zip((parameter.name for parameter in op._schema.arguments), args)) | kwargs
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name():
            raise RuntimeError(f"{op} draws from a generator that is not in capture mode")
        if torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        for parameter in op._schema.arguments:
            if parameter.alias_info and parameter.alias_info.is_write:
                self.overwritten += [(x, x.clone()) for x in tree_leaves(named.get(parameter.name)) if x is not None]
        result = op(*args, **kwargs)
        if not op.is_view:
            self.calls.append((op, args, kwargs, result))
        return result

    def undo(self):
        for tensor, values in reversed(self.overwritten):
            tensor.copy_(values)

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for op, args, kwargs, result in self.calls:
                for kept, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs))):
                    if isinstance(kept, torch.Tensor) and kept is not new:
                        kept.copy_(new)


class Recorder:
    def capture(self, work):
        tape = Tape()
        try:
            with tape:
                output = work()
        finally:
            tape.undo()

        def replay():
            tape.replay()
            return output

        return replay

    def mark(self):
        pass

    def read(self, tensor):
        return tensor.clone()


@contextmanager
def recorder(device):
    yield Recorder()


def install(monkeypatch):
    monkeypatch.setattr(graph, "obstacle", lambda device: None)
    monkeypatch.setattr(graph, "recorder", recorder)
    monkeypatch.setattr(routing, "has_kernels", lambda *args: True)
