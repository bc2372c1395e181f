"""Count the cycles of the Arm inner loops, ours and llama.cpp's, with llvm-mca.

Each kernel's busiest innermost loop is taken from the compiler's assembly. Its cycles are given for
1,024 products of a weight with one token's activation. They are a model's counts, not timings.
"""

import re
import subprocess
import sys
from pathlib import Path

# LLVM has no model of the Cortex-X3 but that of its sibling for servers.
CORES = ["cortex-a710", "neoverse-v2"]
PRODUCTS = {"sdot": 16, "smmla": 32}
ITERATIONS = 200

# The label, which file, a pattern of the symbol, and the bytes of an activation.
KERNELS = [
    ("Decode, int4, dot product", 0, r"dot_blocksKj0_", 2),
    ("Decode, lpbq32, dot product", 0, r"dot_blocksKj4_", 2),
    ("Decode, lpbq16, dot product", 0, r"dot_blocksKj2_", 2),
    ("Decode, int4, i8mm", 0, r"dot_pairsKj0_", 2),
    ("Decode, lpbq32, i8mm", 0, r"dot_pairsKj2_", 2),
    ("Decode, lpbq16, i8mm", 0, r"dot_pairsKj1_", 2),
    ("Decode, int8", 0, r"dot_bytes_sdotKj1_", 2),
    ("Decode, llama.cpp Q4_0, dot product", 1, r"ggml_gemv_q4_0_4x4_q8_0", 1),
    ("Decode, llama.cpp Q4_0, i8mm", 1, r"ggml_gemv_q4_0_4x8_q8_0", 1),
    ("Prefill, dot product", 0, r"dot_bytes_sdotKj3_", 2),
    ("Prefill, i8mm", 0, r"dot_bytes_smmlaKj3_", 2),
    ("Prefill, llama.cpp Q4_0, dot product", 1, r"ggml_gemm_q4_0_4x4_q8_0", 1),
    ("Prefill, llama.cpp Q4_0, i8mm", 1, r"ggml_gemm_q4_0_4x8_q8_0", 1),
]


def function(assembly: str, symbol: str) -> list[str]:
    """The labels and instructions of the first function whose name matches."""
    body = re.search(rf"^\S*{symbol}\S*:\n(.*?)\.cfi_endproc", assembly, re.M | re.S)
    if body is None:
        sys.exit(f"no function matches {symbol}")
    # llama.cpp spells some instructions as numbers, with their text in a comment.
    text = re.sub(r"\.inst\s+\w+\s*//", "", body[1])
    text = re.sub(r"^\s*(\d+:)", r"\1\n", text, flags=re.M)
    lines = (line.split("//")[0].strip() for line in text.splitlines())
    return [it for it in lines if it.endswith(":") or (it and it[0] not in ".#")]


def products(loop: list[str]) -> int:
    return sum(PRODUCTS.get(line.split()[0], 0) for line in loop)


def busiest_loop(lines: list[str]) -> list[str]:
    labels: dict[str, int] = {}
    loops: list[range] = []
    for index, line in enumerate(lines):
        target = re.sub(r"^(\d+)b$", r"\1", line.split()[-1])
        if line.endswith(":"):
            labels[line[:-1]] = index
        elif target in labels and products(lines[labels[target] : index]) > 0:
            loops.append(range(labels[target], index + 1))
    innermost = [
        it for it in loops if not any(o != it and o[0] in it and o[-1] in it for o in loops)
    ]
    bodies = [[lines[at] for at in it if not lines[at].endswith(":")] for it in innermost]
    return max(bodies, key=products)


def cycles(mca: str, core: str, loop: list[str]) -> float:
    text = re.sub(r"(?<=\s)(\.L\w+|\d+[bf])$", "top", "\n".join(loop), flags=re.M)
    command = [mca, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
    report = subprocess.check_output(command, input=f"top:\n{text}\n", text=True)
    return int(report.split("Total Cycles:")[1].split()[0]) / ITERATIONS


def main() -> None:
    if len(sys.argv) != 4:
        sys.exit("usage: arm_counts.py LLVM_MCA OUR_ASSEMBLY LLAMA_CPP_ASSEMBLY")
    files = [Path(it).read_text() for it in sys.argv[2:]]
    for label, file, symbol, planes in KERNELS:
        loop = busiest_loop(function(files[file], symbol))
        thousands = products(loop) / planes / 1024
        counts = (f"{cycles(sys.argv[1], core, loop) / thousands:.0f} on {core}" for core in CORES)
        print(f"| {label} | {', '.join(counts)} | | | |")


if __name__ == "__main__":
    main()
