"""Export SmolLM2-135M-Instruct for SM8650 with ExecuTorch, at a context of 256.

Usage: executorch_export.py kv|hybrid

Works in the current folder. The log has the compiler's count of DDR bytes.
"""

import importlib
import json
import runpy
import sys
import types
from pathlib import Path

EXPORTER = "executorch.examples.qualcomm.oss_scripts.llama"

# The wheel lacks the model's parameters.
PARAMS = {
    "dim": 576,
    "ffn_dim_multiplier": 1,
    "hidden_dim": 1536,
    "n_heads": 9,
    "n_kv_heads": 3,
    "n_layers": 30,
    "norm_eps": 1e-05,
    "rope_theta": 100000.0,
    "use_scaled_rope": False,
    "vocab_size": 49152,
    "use_hf_rope": False,
    "attention_qkv_bias": False,
}

# One short conversation, which is the least calibration that it can be timed with.
CALIBRATION = [
    {"role": "user", "content": "Why do we have seasons?"},
    {
        "role": "assistant",
        "content": "The Earth's axis leans by about 23 degrees. For half of the year the north "
        "faces the Sun, so its days are long and warm; six months later it is the south's turn.",
    },
]


def mend_torchtune() -> None:
    """torchtune 0.6.1 imports two modules that no longer work with torchao 0.18."""
    moved = importlib.import_module("torchao.quantization.quantize_.workflows.nf4.nf4_tensor")
    sys.modules["torchao.dtypes.nf4tensor"] = moved
    unused = types.ModuleType("torchtune.training.quantization")
    vars(unused)["get_quantizer_mode"] = None
    sys.modules[unused.__name__] = unused


def log_compiler_summary() -> None:
    utils = importlib.import_module("executorch.backends.qualcomm.utils.utils")
    info = utils.QnnExecuTorchLogLevel.kLogLevelInfo
    levels = types.SimpleNamespace(kLogLevelDebug=info, kLogLevelError=info)
    vars(utils)["QnnExecuTorchLogLevel"] = levels


def main() -> None:
    mode = sys.argv[1]
    mend_torchtune()
    log_compiler_summary()
    if mode == "hybrid":
        # With its rotation of Q and K, the prefill graph does not compile.
        config = importlib.import_module(EXPORTER).SUPPORTED_LLM_MODELS["smollm2_135m"]
        object.__setattr__(config, "r3", False)
    Path("params.json").write_text(json.dumps(PARAMS))
    Path("calibration.json").write_text(json.dumps([{"messages": CALIBRATION}]))
    options = {
        "artifact": "out",
        "build_folder": "build-x86",
        "calib_samples": "calibration.json",
        "decoder_model": "smollm2_135m",
        "max_seq_len": "256",
        "model_mode": mode,
        "params": "params.json",
        "prompt": "Hello",
        "soc_model": "SM8650",
    }
    sys.argv[1:] = [f"--{name}={value}" for name, value in options.items()]
    sys.argv += ["--compile_only", "--enable_x86_64"]
    runpy.run_module(f"{EXPORTER}.llama", run_name="__main__")


if __name__ == "__main__":
    main()
