"""Runs FOLDER/program.pte on ExecuTorch's runtime.

Usage: run_nodes.py FOLDER

`forward` gets the floats in FOLDER/input, and the floats of output N go to FOLDER/output.N.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from executorch.runtime import Runtime

folder = Path(sys.argv[1])
program = Runtime.get().load_program(folder / "program.pte")
method = program.load_method("forward")
shape = method.metadata.input_tensor_meta(0).sizes()
floats = torch.from_numpy(np.fromfile(folder / "input", np.float32)).reshape(shape)
for index, output in enumerate(method.execute([floats])):
    output.numpy().tofile(folder / f"output.{index}")
