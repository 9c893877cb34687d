"""Running an op on the local shards of DTensors, by its rule from `opreg.sharding`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from opreg.core.call import PLAIN, Call, as_result, as_tuple, replace
from opreg.dispatch import dtensor_plans
from opreg.sharding import Instead, Labels, Part, Split, is_dtensor

if TYPE_CHECKING:  # importing these takes a second
    from torch.distributed.tensor import DeviceMesh, DTensor, Placement


def run(call: Call, request: str | None, enter: Callable[[str, tuple[Any, ...]], Any]) -> Any:
    """Redistribute the inputs, run the op on the local tensors through `enter`, and wrap the results."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    op = call.op
    split = op.sharding(*call.args) if op.sharding is not None else Split([(None,) * t.ndim for t in call.tensors])
    if isinstance(split, Instead):
        return as_result([result for name, args in split.calls for result in as_tuple(enter(name, args))])

    mesh = _common_mesh(call)
    tensors = call.tensors
    whole, lead = [Replicate()] * mesh.ndim, tensors[0]
    # For each dimension of the mesh, the label that it divides, or None. Written tensors cannot move, so they decide.
    divides: list[int | None] = [None] * mesh.ndim
    exchanged = (split.exchange.label,) if split.exchange else ()
    for tensor, labels in zip(tensors, split.inputs):
        if call.written and not any(tensor is target for target in call.written):
            continue
        for i, placement in enumerate(tensor.placements if is_dtensor(tensor) else ()):
            if type(placement) is Shard and (divides[i] is None or labels[placement.dim] in exchanged):
                divides[i] = labels[placement.dim]

    def placements(labels: Labels, elsewhere: "Placement") -> list["Placement"]:
        return [Replicate() if d is None else Shard(labels.index(d)) if d in labels else elsewhere for d in divides]

    def shard(tensor: Any, labels: Labels) -> Tensor:
        wanted = placements(labels, Replicate())
        held = list(tensor.placements) if is_dtensor(tensor) else whole
        if held != wanted and any(tensor is target for target in call.written):
            raise ValueError(
                f"{op.name}: {call.name_of(tensor)} is written on its local shards, so its placements must be "
                f"{wanted}, but are {held}. Redistribute it once, before the first call"
            )
        if not is_dtensor(tensor):  # it stands for the same value on every rank
            if wanted == whole and not tensor.requires_grad:
                return tensor
            tensor = DTensor.from_local(tensor, mesh, whole)
        if list(tensor.placements) != wanted:
            tensor = tensor.redistribute(mesh, wanted)
        # A rank that sees all of a tensor and only part of the work has only part of its gradient.
        if call.recording and tensor.requires_grad and not torch.compiler.is_compiling():
            return dtensor_plans.to_local(tensor, tuple(placements(labels, Partial())))
        local = tensor.to_local(grad_placements=placements(labels, Partial()))
        return local.detach() if local.requires_grad and not tensor.requires_grad else local  # a frozen parameter's

    with torch.set_grad_enabled(call.recording):  # each step above is an autograd function, which is slow
        shards = list(map(shard, tensors, split.inputs))
    args: Sequence[object] = replace(call.args, call.paths, shards)
    exchange = split.exchange if split.exchange and split.exchange.label in divides else None
    starts = _starts(_sizes(tensors, split), divides, mesh) if split.localize is not None or exchange else []
    if split.localize is not None:
        args = split.localize(list(args), starts)

    def stack(local: Tensor) -> Tensor:
        placed = [Shard(0) if label in exchanged else Replicate() for label in divides]
        move = _moved if torch.compiler.is_compiling() else OpregMove.apply
        return move(local.unsqueeze(0), mesh, placed, whole)

    found = exchange.run(Part(args, starts[exchange.label], enter, stack)) if exchange else enter(op.name, tuple(args))
    results, pairs = [], [(x, local) for x, local in zip(tensors, shards) if is_dtensor(x)]
    for i, local in enumerate(as_tuple(found)):
        local = split.finish(local) if split.finish is not None else local
        labels = split.outputs[i] if split.outputs else split.inputs[0]
        if call.problem.outputs:
            shape, strides = call.problem.outputs[i].shape, call.problem.outputs[i].stride()
        else:
            sizes = [lead.shape[d] if d is not None else size for d, size in zip(labels, local.shape)]
            shape = (*sizes, *local.shape[len(sizes) :])
            strides = torch.empty(shape, device="meta").stride()
        placed = [Replicate() if d in exchanged else p for d, p in zip(divides, placements(labels, Partial()))]
        wrapped = DTensor.from_local(local, mesh, placed, shape=torch.Size(shape), stride=strides)
        results.append((wrapped, local))
    outputs = [wrapped for wrapped, _ in results]
    if torch.compiler.is_compiling():
        return as_result(outputs)
    if call.written:
        increment_version(call.written)  # a DTensor has a version counter apart from its shard's
    if call.recording:
        aliased = [(x, local) for x, local in (*pairs, *results) if not x.is_inference() and _holds(x, local)]
        writes = dtensor_plans.Writes([x for x, _ in aliased], [local for _, local in aliased])
        for _, local in results:
            if local.requires_grad:
                local.register_hook(writes)
    held = [list(x.placements) if is_dtensor(x) else whole for x in tensors]
    none_moved = not exchange and held == [placements(labels, Replicate()) for labels in split.inputs]
    if none_moved and _can_plan(call, split, outputs):
        grad_placements = [tuple(placements(labels, Partial())) for labels in split.inputs]
        dtensor_plans.add(call, request, split, starts, grad_placements, outputs)
    return as_result(outputs)


def _moved(local: Tensor, mesh: "DeviceMesh", source: Sequence["Placement"], target: Sequence["Placement"]) -> Tensor:
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(local, mesh, source).redistribute(mesh, target).to_local()


class OpregMove(torch.autograd.Function):
    """`_moved` between even shards and replicas, with a second derivative, which torch 2.11 would silently drop."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, mesh: "DeviceMesh", source: Any, target: Any) -> Tensor:
        ctx.back = mesh, target, source
        return _moved(local, mesh, source, target)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return OpregMove.apply(grad, *ctx.back), None, None, None


def _can_plan(call: Call, split: Split, results: Sequence[Tensor]) -> bool:
    if (results and not call.op.check) or ((split.localize or split.finish) and not split.reusable):
        return False  # the results' shapes or the split may depend on the tensors' values
    if not call.recording:
        return True
    # The gradient of a plain tensor needs a sum over the ranks, and an inference tensor has no version to follow.
    return all(not x.is_inference() if is_dtensor(x) else not x.requires_grad for x in call.tensors)


def _holds(dtensor: "DTensor", local: Tensor) -> bool:
    """Whether `local` is the DTensor's own shard, and not a redistributed copy."""
    with torch.no_grad():
        return type(local) in PLAIN and dtensor.to_local().untyped_storage() is local.untyped_storage()


def _common_mesh(call: Call) -> "DeviceMesh":
    sharded = [tensor for tensor in call.tensors if is_dtensor(tensor)]
    for tensor in sharded[1:]:
        if tensor.device_mesh != sharded[0].device_mesh:
            raise ValueError(
                f"{call.op.name}: {call.name_of(tensor)} must be on {call.name_of(sharded[0])}'s mesh "
                f"{sharded[0].device_mesh}, but is on {tensor.device_mesh}"
            )
    return sharded[0].device_mesh


def _sizes(tensors: Sequence[Tensor], split: Split) -> list[int]:
    """The size along each label: the first tensor's shape, and then the dimensions that only other tensors have."""
    sizes = list(tensors[0].shape)
    for tensor, labels in zip(tensors, split.inputs):
        for label, size in zip(labels, tensor.shape):
            if label is not None and label >= tensors[0].ndim:
                sizes += [0] * (label + 1 - len(sizes))
                sizes[label] = size
    return sizes


def _starts(shape: Sequence[int], divides: Sequence[int | None], mesh: "DeviceMesh") -> list[int]:
    """Where this rank's shard starts. DTensor divides as `torch.chunk` does, one mesh dimension at a time."""
    starts, sizes = [0] * len(shape), list(shape)
    for mesh_dim, dim in enumerate(divides):
        if dim is not None:
            chunk = (sizes[dim] + mesh.size(mesh_dim) - 1) // mesh.size(mesh_dim)
            skipped = min(chunk * mesh.get_local_rank(mesh_dim), sizes[dim])
            starts[dim] += skipped
            sizes[dim] = min(chunk, sizes[dim] - skipped)
    return starts
