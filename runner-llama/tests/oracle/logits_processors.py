"""Prints the probabilities that `transformers` gives for the cases on stdin, as JSON."""

import json
import sys
from typing import Any

import torch
import transformers as hf


def probabilities(case: dict[str, Any]) -> list[float]:
    sampling, answer = case["sampling"], case["answer"]
    ids = torch.tensor([case["prompt"] + answer])
    scores = torch.tensor([case["logits"]])
    scores = hf.SequenceBiasLogitsProcessor([[[t], b] for t, b in case["bias"]])(ids, scores)
    scores = hf.RepetitionPenaltyLogitsProcessor(sampling["repetition_penalty"])(ids, scores)
    # These two are OpenAI's definitions, which `transformers` lacks.
    for token in set(answer):
        scores[0, token] -= answer.count(token) * sampling["frequency_penalty"]
        scores[0, token] -= sampling["presence_penalty"]
    for warper in [
        hf.TemperatureLogitsWarper(sampling["temperature"]),
        hf.TopKLogitsWarper(sampling["top_k"] or scores.shape[1]),
        hf.TopPLogitsWarper(sampling["top_p"]),
        hf.MinPLogitsWarper(sampling["min_p"]),
    ]:
        scores = warper(ids, scores)
    return scores.softmax(-1)[0].tolist()


def log_softmax(case: dict[str, Any]) -> list[float]:
    return torch.tensor(case["logits"]).log_softmax(-1).tolist()


print(json.dumps([[probabilities(case), log_softmax(case)] for case in json.load(sys.stdin)]))
