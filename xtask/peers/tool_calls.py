"""The share of right tool calls of a served model, beside the float model in `transformers`.

python tool_calls.py URL CHECKPOINT

URL is that of a running `ptero serve`. CHECKPOINT is its model, which must write calls as JSON
between `<tool_call>` tags. Both sides are greedy. An answer is right if it has exactly the calls
of its label in tool_calls.tsv, which is model-labelled. Case does not count.
"""

import copy
import csv
import json
import re
import sys
import urllib.request
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

Calls = list[tuple[str, Any]]

MAX_TOKENS = 64
BATCH = 25
TEXT = {"type": "string"}
FUNCTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "get_weather": ("Get the weather in a city", {"city": TEXT}),
    "set_timer": ("Start a timer", {"minutes": {"type": "integer"}}),
    "convert_currency": (
        "Convert money between ISO currency codes",
        {"amount": {"type": "number"}, "source": TEXT, "target": TEXT},
    ),
    "switch_light": ("Turn a room's light on or off", {"room": TEXT, "on": {"type": "boolean"}}),
    "track_parcel": ("Find a parcel", {"number": TEXT}),
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "parameters": {"type": "object", "properties": fields, "required": list(fields)},
        },
    }
    for name, (description, fields) in FUNCTIONS.items()
]


def labelled() -> dict[str, Calls]:
    """Each request with its calls. A label lists a tool's name and its arguments in order."""
    with Path(__file__).with_suffix(".tsv").open(encoding="utf-8") as file:
        rows = list(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    return {
        request: [
            (name, dict(zip(FUNCTIONS[name][1], values, strict=True)))
            for name, *values in json.loads(label)
        ]
        for request, label in rows
    }


def served(url: str, request: str) -> Calls:
    body = {
        "messages": [{"role": "user", "content": request}],
        "tools": TOOLS,
        "temperature": 0,
        "max_tokens": MAX_TOKENS,
    }
    headers = {"Content-Type": "application/json"}
    post = urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(post) as response:
        message = json.load(response)["choices"][0]["message"]
    functions = [call["function"] for call in message.get("tool_calls") or []]
    return [(it["name"], json.loads(it["arguments"])) for it in functions]


def parsed(answer: str) -> Calls:
    calls = []
    for text in re.findall(r"<tool_call>(.*?)</tool_call>", answer, re.DOTALL):
        try:
            call = json.loads(text)
            arguments = call["arguments"]
            is_text = isinstance(arguments, str)
            calls.append((call["name"], json.loads(arguments) if is_text else arguments))
        except (ValueError, KeyError, TypeError):
            continue
    return calls


def floating(checkpoint: str, requests: list[str]) -> list[Calls]:
    """The tools are computed once, and each batch goes on from a copy of their cache."""
    tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint)
    model: Any = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    prompts = tokenizer.apply_chat_template(
        [[{"role": "user", "content": request}] for request in requests],
        tools=TOOLS,
        add_generation_prompt=True,
        return_dict=True,
    )["input_ids"]
    columns = enumerate(zip(*prompts, strict=False))
    shared = next(at for at, ids in columns if len(set(ids)) > 1)
    with torch.no_grad():
        tools = model(torch.tensor([prompts[0][:shared]]), use_cache=True).past_key_values

    answers = []
    for start in range(0, len(prompts), BATCH):
        batch = prompts[start : start + BATCH]
        width = max(map(len, batch))
        ids = [it[:shared] + [0] * (width - len(it)) + it[shared:] for it in batch]
        mask = [[1] * shared + [0] * (width - len(it)) + [1] * (len(it) - shared) for it in batch]
        cache = copy.deepcopy(tools)
        cache.reorder_cache(torch.zeros(len(batch), dtype=torch.long))
        written = model.generate(
            torch.tensor(ids),
            attention_mask=torch.tensor(mask),
            past_key_values=cache,
            do_sample=False,
            max_new_tokens=MAX_TOKENS,
        )
        answers += tokenizer.batch_decode(written[:, width:])
    return [parsed(answer) for answer in answers]


def folded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: folded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [folded(item) for item in value]
    return value.casefold() if isinstance(value, str) else value


def main() -> None:
    url, checkpoint = sys.argv[1:]
    labels = labelled()
    sides = {
        "ptero": [served(url, request) for request in labels],
        "transformers": floating(checkpoint, list(labels)),
    }
    for side, answers in sides.items():
        pairs = zip(labels.items(), answers, strict=True)
        wrong = [(it[0], found) for it, found in pairs if folded(found) != folded(it[1])]
        for request, found in wrong:
            print(f"{side}: {request} -> {found}", file=sys.stderr)
        print(f"{side}: {len(labels) - len(wrong)} of {len(labels)} right")
    same = sum(folded(a) == folded(b) for a, b in zip(*sides.values(), strict=True))
    print(f"the same calls on both sides: {same} of {len(labels)}")


if __name__ == "__main__":
    main()
