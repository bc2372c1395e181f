"""Apply chat templates with `transformers`.

Reads {"tokenizer", "cases"} from stdin, where a case has a "config", "messages" and the keyword
"options" of `apply_chat_template`. Prints {"text", "ids"} for each, or null where it raised.
"""

# mypy: ignore-missing-imports

import json
import sys
from typing import Any

import jinja2


def apply(tokenizer: Any, case: dict[str, Any]) -> dict[str, Any] | None:
    config = case["config"]
    tokenizer.bos_token = config.get("bos_token")
    tokenizer.eos_token = config.get("eos_token")
    options = case["options"] | {"chat_template": config["template"], "return_dict": False}
    try:
        text = tokenizer.apply_chat_template(case["messages"], tokenize=False, **options)
    except jinja2.TemplateError:
        return None
    return {"text": text, "ids": tokenizer.apply_chat_template(case["messages"], **options)}


def main() -> None:
    # Templates need no torch, and `transformers` would spend ten seconds importing it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers import PreTrainedTokenizerFast

    request = json.load(sys.stdin.buffer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=request["tokenizer"])  # type: ignore[no-untyped-call, unused-ignore]
    print(json.dumps([apply(tokenizer, case) for case in request["cases"]]))


if __name__ == "__main__":
    main()
