"""Plans for calls on DTensors in which no tensor moves between ranks: unwrap, call the op, and wrap its results.

`DTensor.to_local` and `from_local` take tens of microseconds each, to work out what a plan already knows.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from opreg import torch_private
from opreg.core.call import Call, Path
from opreg.core.spec import like_elementwise
from opreg.dispatch.codegen import Code, argument_source, listed, variable
from opreg.dispatch.mutation import written_paths
from opreg.sharding import Split, is_dtensor

if TYPE_CHECKING:  # importing these takes a second
    from torch.distributed.tensor import DeviceMesh, DTensor, Placement

Placements = tuple["Placement", ...]


def add(
    call: Call,
    request: str | None,
    split: Split,
    starts: list[int],
    grad_placements: Sequence[Placements],
    results: Sequence["DTensor"],
) -> None:
    """Keep a plan for calls like this one, which gave `results`. `grad_placements` has an entry for each tensor."""
    code, shards, tracked = Code(len(call.args)), dict[Path, str](), dict[Path, _Layout]()
    for path, tensor, placements in zip(call.paths, call.tensors, grad_placements):
        if is_dtensor(tensor):
            name, spec = variable(path), torch_private.dtensor_spec(tensor)
            test = f"(spec := {name}.{torch_private.DTENSOR_SPEC}) is not $spec and spec != $spec"
            code.add(f"if {test}: return False", spec=spec)
            if call.recording and tensor.requires_grad:
                tracked[path] = _Layout(type(tensor), spec.mesh, placements, tensor.shape)
            else:  # the shard of a frozen parameter may still require grad
                shards[path] = shard = f"x{len(shards)}"
                code.add(
                    f"if ({shard} := {name}.{torch_private.LOCAL_TENSOR}).requires_grad: {shard} = {shard}.detach()"
                )
    if tracked:
        code.add(f"local = $unwrap($layouts, {listed(list(tracked))})", unwrap=_unwrap, layouts=list(tracked.values()))
        shards |= {path: f"local[{i}]" for i, path in enumerate(tracked)}

    arguments = argument_source(call.args, shards)
    if split.localize:
        arguments = f"$localize(list({arguments}), $starts)"
    entry = call.op.by_position(call.op.entry(request))
    code.add(f"result = $entry(*{arguments})", entry=entry, localize=split.localize, starts=starts)
    if call.written:
        code.add(f"$bump(({listed(written_paths(call))}))", bump=increment_version)

    outputs = [f"result[{i}]" for i in range(len(results))] if len(results) != 1 else ["result"]
    outputs = [f"$finish({output})" if split.finish else output for output in outputs]
    # DTensor's `__init__` does nothing, slowly.
    makers = [(partial(y.__new__, type(y), requires_grad=False), torch_private.dtensor_spec(y)) for y in results]
    if tracked:
        inputs = f"({listed(list(shards))}), ({', '.join(shards.values())},)"
        code.add(
            f"return $wrap(($makers, {inputs}), {', '.join(outputs)})", wrap=_wrap, makers=makers, finish=split.finish
        )
    else:
        for i, (output, (make, spec)) in enumerate(zip(outputs, makers)):
            code.add(f"y{i} = $make({output}, $spec)", make=make, spec=spec, finish=split.finish)
        code.add("return " + ", ".join(f"y{i}" for i in range(len(results))))
    call.op.entries[request].plans.add_exact(call, None, code)


def to_local(dtensor: "DTensor", grad_placements: Placements) -> Tensor:
    """`dtensor.to_local`, with a backward that can be differentiated, which that of torch 2.11 cannot."""
    return _unwrap([_Layout(type(dtensor), dtensor.device_mesh, grad_placements, dtensor.shape)], dtensor)[0]


class Writes:
    """Makes a write to each DTensor count as one to its local tensor, when called before the backward.

    A DTensor bumps only its own version counter, so autograd would miss that a saved local tensor was overwritten.
    """

    def __init__(self, dtensors: Sequence[Tensor], shards: Sequence[Tensor]) -> None:
        self._outer, self._inner = torch_private.Versions(dtensors), torch_private.Versions(shards)

    def __call__(self, grad: object = None) -> None:
        increment_version([shard for shard, changed in zip(self._inner.aliases, self._outer.changed()) if changed])


class _Layout(NamedTuple):
    """How the local gradients of an input make up its gradient."""

    kind: type["DTensor"]
    mesh: "DeviceMesh"
    placements: Placements
    shape: torch.Size

    def wrap(self, grad: Tensor) -> Tensor:
        spec = like_elementwise(grad)
        strides = spec._replace(shape=self.shape).stride()
        return self.kind.from_local(spec.arrange(grad), self.mesh, self.placements, shape=self.shape, stride=strides)


class OpregToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layouts: list[_Layout], *dtensors: Tensor) -> tuple[Tensor, ...]:
        ctx.layouts = layouts
        ctx.set_materialize_grads(False)
        return tuple([torch_private.local_tensor(x).detach() for x in dtensors])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *[None if grad is None else layout.wrap(grad) for layout, grad in zip(ctx.layouts, grads)]


class OpregFromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: tuple[Any, ...], *results: Tensor) -> object:
        ctx.makers, inputs, shards = job
        outputs = [make(result.detach(), spec) for (make, spec), result in zip(ctx.makers, results)]
        ctx.writes = Writes((*inputs, *outputs), (*shards, *results))
        ctx.mark_non_differentiable(*[y for y, result in zip(outputs, results) if not result.requires_grad])
        ctx.set_materialize_grads(False)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: "DTensor | None") -> tuple[Tensor | None, ...]:
        ctx.writes()
        return None, *[None if grad is None else _local_grad(grad, spec) for (_, spec), grad in zip(ctx.makers, grads)]


def _local_grad(grad: "DTensor", spec: Any) -> Tensor:
    """Each rank's term of a sum gets the whole gradient."""
    from torch.distributed.tensor import Replicate

    wanted = tuple([Replicate() if placement.is_partial() else placement for placement in spec.placements])
    return (grad if grad.placements == wanted else grad.redistribute(spec.mesh, wanted)).to_local()


_unwrap, _wrap = torch_private.bare_apply(OpregToLocal), torch_private.bare_apply(OpregFromLocal)
