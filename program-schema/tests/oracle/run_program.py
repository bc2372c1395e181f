"""Runs the program that `tests/it/executorch.rs` wrote on ExecuTorch, and prints the results."""

import sys

import torch
from executorch.runtime import Runtime, Verification


def main() -> None:
    program = Runtime.get().load_program(sys.argv[1], verification=Verification.InternalConsistency)
    forward = program.load_method("forward")
    for _ in range(2):
        print("forward", forward.execute([torch.tensor([1.0, 10.0])])[0].tolist())
    for name in sorted(program.method_names):
        if name.startswith("get_"):
            print(name, program.load_method(name).execute([]))
    print("delegated", program.metadata("delegated").output_tensor_meta(0).sizes())


if __name__ == "__main__":
    main()
