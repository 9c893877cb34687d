"""Times `quantized_linear` from 1 to 4,096 tokens, beside bf16 cuBLAS, torch's own kernels and gemlite, if installed.

    python benchmarks/quantized.py [--shapes KxN ...] [--tokens T ...] [--schemes S ...] [--only CONTENDER ...]

Times are on the device. The limit is a copy that moves as many bytes as the weight and its scales have. To see which of
opreg's backends is faster, pass `--only cuda triton torch`. gemlite compiles for a second or more at each size.
It runs the configurations that it ships for the card, and at other sizes its default one, unless `--tune` is given.
"""

import argparse
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import measurements
import torch
import torch.nn.functional as F

import opreg
from opreg.backends.torch.quantization import decode, dequantize
from opreg.bench.timing import device_time

SHAPES = ((2048, 2048), (4096, 28_672), (14_336, 4096), (4096, 14_336))
TOKENS = (1, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
# The format, the weight's block, and whether x is quantized too.
SCHEMES = {
    "fp8": ("fp8", (1, None), False),
    "fp8-blocks": ("fp8", (128, 128), False),
    "int8": ("int8", (1, None), False),
    "int4": ("int4", (1, 128), False),
    "fp8-by-fp8": ("fp8", (1, None), True),
    "fp8-by-fp8-blocks": ("fp8", (128, 128), True),
    "int8-by-int8": ("int8", (1, None), True),
}
ROTATION_BYTES, MOST_COPIES = 200e6, 100  # four times an H100's L2
MOST_INT4PACK_TOKENS = 256  # its time grows with the tokens from the start
DEVICE, DTYPE = "cuda", torch.bfloat16


class Layer(NamedTuple):
    weight: torch.Tensor
    scale: torch.Tensor
    block: tuple
    takes_codes: bool


# A contender takes a layer, and returns None if it has no kernel for that. Otherwise it returns a function from x and
# x's scales to the call that is timed, or to None. Whatever either does before the call, such as repacking, is free.


def with_opreg(backend, layer):
    op = opreg.get_op("quantized_linear", backend)

    def call(x, x_scale):
        options = {"block": layer.block, "x_scale": x_scale, "dtype": DTYPE}
        run = partial(op, x, layer.weight, layer.scale, **options)
        return run if op.explain(*run.args, **options).backend else None

    return call


def with_scaled_mm(layer):
    if not layer.takes_codes or layer.weight.dtype != torch.float8_e4m3fn:
        return None

    def call(x, x_scale):
        if layer.block[1]:
            x_scale = x_scale.T.contiguous().T
        takes_tokens = not layer.block[1] or len(x) % 4 == 0
        run = partial(torch._scaled_mm, x, layer.weight.T, x_scale, layer.scale.T, out_dtype=DTYPE)
        return run if takes_tokens else None

    return call


def with_int_mm(layer):
    def product(x, x_scale):
        return (torch._int_mm(x, layer.weight.T) * x_scale * layer.scale.T).to(DTYPE)

    if not layer.takes_codes or layer.weight.dtype != torch.int8:
        return None
    return lambda x, x_scale: partial(product, x, x_scale) if len(x) > 16 else None


def with_int4pack(layer):
    if layer.weight.dtype != torch.uint8:
        return None
    packed = torch._convert_weight_to_int4pack(layer.weight << 4 | layer.weight >> 4, 8)  # its first nibble is high
    scales = layer.scale.T.to(DTYPE)
    arguments = packed, layer.block[1], torch.stack((scales, torch.zeros_like(scales)), -1).contiguous()
    return lambda x, _: partial(torch._weight_int4pack_mm, x, *arguments) if len(x) <= MOST_INT4PACK_TOKENS else None


def with_gemlite(layer):
    from gemlite import helper

    weight, scale, options = layer.weight, layer.scale, {"device": layer.weight.device, "dtype": DTYPE}
    if layer.takes_codes or layer.block[0] != 1:
        return None
    if weight.dtype == torch.uint8:
        nibbles, scale = (decode(weight, DTYPE) + 8).to(torch.uint8), scale.reshape(-1, 1)
        module = helper.A16W4_HQQ_INT(**options).from_weights(nibbles, scale, torch.full_like(scale, 8))
    else:
        kind = helper.A16W8_INT8 if weight.dtype == torch.int8 else helper.A16W8_FP8
        module = kind(**options).from_weights(weight, scales=scale.to(DTYPE))
    return lambda x, _: partial(module, x)


def start_gemlite(tune=False):
    """Call it before timing gemlite. With `tune` it tries many configurations at each size."""
    import gemlite

    gemlite.set_autotune("fast" if tune else "default")


USUAL = {"opreg": partial(with_opreg, None), "_scaled_mm": with_scaled_mm, "_int_mm": with_int_mm}
USUAL["_weight_int4pack_mm"] = with_int4pack
CONTENDERS = USUAL | {name: partial(with_opreg, name) for name in ("cuda", "triton", "torch")}
CONTENDERS["gemlite"] = with_gemlite


def copies_for(size):
    """How many calls, which each move `size` bytes, leave nothing in the L2 for the next round."""
    return max(2, min(MOST_COPIES, int(ROTATION_BYTES / size) + 1))


def limit(size):
    sources = [torch.randn(size // 4 // 8 * 8, device=DEVICE, dtype=DTYPE) for _ in range(copies_for(size))]
    return min(device_time([getattr(x, name) for x in sources]) for name in ("clone", "neg"))


def time_layers(record, layers, inputs, expected, size):
    """Records the time of one call on each of `layers`, which are what a contender returned."""
    calls = [layer(*inputs) for layer in layers[: copies_for(size + expected.nbytes)]]
    if calls[0] is not None:
        error = (calls[0]() - expected).float().norm() / expected.float().norm()
        assert error < 0.02, f"it is wrong by {error:.2g} at {len(expected)} tokens"
        record(len(expected), us=device_time(calls))


def report_scheme(record, scheme, weight, xs, contenders):
    """Times each contender that has a kernel for the scheme."""
    format, block, takes_codes = SCHEMES[scheme]
    q, scale = opreg.ops.quantize(weight, format, block=block)
    size, exact = q.nbytes + scale.nbytes, dequantize(q, scale, block, DTYPE)
    layers = [Layer(q.clone(), scale.clone(), block, takes_codes) for _ in range(copies_for(size))]
    cases = []
    for x in xs:
        inputs = opreg.ops.quantize(x, format, block=(1, block[1])) if takes_codes else (x, None)
        cases.append((inputs, F.linear(dequantize(*inputs, (1, block[1]), DTYPE) if takes_codes else x, exact)))
    record(scheme, "opreg", "limit", us=limit(size))
    for name in contenders:
        with measurements.attempt(name):
            prepared = [CONTENDERS[name](layer) for layer in layers]
            for case in cases if prepared[0] is not None else ():
                time_layers(partial(record, scheme, name), prepared, *case, size)


@torch.no_grad()
def report(k, n, tokens=TOKENS, schemes=SCHEMES, contenders=USUAL):
    record = partial(measurements.record, "quantized", f"{k} to {n}")
    weight = torch.randn(n, k, device=DEVICE, dtype=DTYPE) * k**-0.5
    xs = [torch.randn(count, k, device=DEVICE, dtype=DTYPE) for count in tokens]
    plain = [partial(partial, F.linear, weight=weight.clone()) for _ in range(copies_for(weight.nbytes))]
    for x in xs:
        time_layers(partial(record, "bfloat16", "cuBLAS"), plain, (x,), F.linear(x, weight), weight.nbytes)
    for scheme in schemes:
        report_scheme(record, scheme, weight, xs, contenders)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", default=SHAPES, type=lambda text: tuple(map(int, text.split("x"))))
    parser.add_argument("--tokens", nargs="+", default=TOKENS, type=int)
    parser.add_argument("--schemes", nargs="+", default=SCHEMES, choices=SCHEMES)
    parser.add_argument(
        "--only", nargs="+", default=[*USUAL, *["gemlite"] * bool(find_spec("gemlite"))], choices=CONTENDERS
    )
    parser.add_argument("--tune", action="store_true", help="let gemlite tune itself")
    options = measurements.parse_args(parser)
    if "gemlite" in options.only:
        start_gemlite(options.tune)
    torch.manual_seed(0)
    for shape in options.shapes:
        report(*shape, options.tokens, options.schemes, options.only)
