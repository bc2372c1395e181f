"""Prints what `transformers` generates under each generation config on stdin, as JSON.

The model is the tests' toy: each token gives its successor a logit of 8, and all others 0.
"""

import json
import sys
from typing import Any

import torch
import transformers as hf
from transformers.modeling_outputs import CausalLMOutputWithPast

job = json.load(sys.stdin)
vocab = len(job["successors"])
table = 8.0 * torch.nn.functional.one_hot(torch.tensor(job["successors"]), vocab)


def forward(input_ids: torch.Tensor, **_: Any) -> CausalLMOutputWithPast:
    logits: Any = table[input_ids]
    return CausalLMOutputWithPast(logits=logits)


def generate(stated: dict[str, Any]) -> list[int]:
    sizes: dict[str, Any] = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    model: Any = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=vocab, num_hidden_layers=1, **sizes))
    model.forward = forward
    model.generation_config = hf.GenerationConfig.from_dict({**stated, "use_cache": False})
    ids = model.generate(torch.tensor([job["prompt"]]))[0, len(job["prompt"]) :].tolist()
    return [token for token in ids if token != stated["eos_token_id"]]


print(json.dumps([generate(stated) for stated in job["configs"]]))
