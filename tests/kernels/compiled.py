"""Compile every kernel with no GPU. Run as a module, it prints what each one needs."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from eigenstream.core.kernels import codes, head, scan, update
from eigenstream.core.linalg.gram_schmidt import DECAY, PANEL

SHARED_LIMIT = {80: 99 * 1024, 90: 227 * 1024}  # the smallest of the sm_8x cards, and an H100
FLOATS = {"floor": "fp32", "keep": "fp32", "add": "fp32"}


def _scans():
    for rows, products in (("bf16", "bf16"), ("fp32", "bf16"), ("fp32", "fp32")):
        types = {"rows_ptr": f"*{rows}", "mask_ptr": "*i1", "block_ptr": f"*{products}"}
        constants = scan.TILE | {"column_stride": 1}
        yield (
            f"centre_kernel[{rows},{products}]",
            (scan.centre_kernel, "*fp32", types, constants, scan.LAUNCH),
        )


VARIANTS = {
    **dict(_scans()),
    **{
        f"codes_kernel[{rows}]": (
            codes.codes_kernel,
            "*fp32",
            {"rows_ptr": f"*{rows}"},
            codes.TILE,
            codes.LAUNCH,
        )
        for rows in ("bf16", "fp32")
    },
    **{
        kernel.__name__: (kernel, "*fp32", FLOATS, {"TILE": update.TILE}, update.LAUNCH)
        for kernel in (
            update.weighted_sum_kernel,
            update.gram_kernel,
            update.inverse_root_kernel,
            update.apply_kernel,
        )
    },
    "panel_kernel": (
        head.panel_kernel,
        "*fp64",
        {"order_ptr": "*i64", "count_ptr": "*i64"},
        {"DECAY": DECAY, "PANEL": PANEL},
        head.PANEL_LAUNCH,
    ),
    "correct_kernel": (head.correct_kernel, "*fp64", {}, {"TILE": head.TILE}, head.CORRECT_LAUNCH),
}


@dataclass
class Needs:
    shared: int
    registers: int
    spilled: int


def needs(name, capability):
    kernel, pointer, types, constants, options = VARIANTS[name]
    signature, aligned = {}, {}
    for place, argument in enumerate(kernel.arg_names):
        default = pointer if argument.endswith("_ptr") else "i32"
        signature[argument] = "constexpr" if argument in constants else types.get(argument, default)
        if argument.endswith("_ptr") or argument in (
            "width",
            "rank",
            "row_stride",
            "stream_stride",
        ):
            aligned[(place,)] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, aligned)
    built = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(built.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return Needs(built.metadata.shared, int(registers), int(stack))


if __name__ == "__main__":
    for name in VARIANTS:
        for capability in SHARED_LIMIT:
            print(f"{name:28} sm_{capability} {needs(name, capability)}")
