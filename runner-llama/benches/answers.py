"""Measures what docs/generation.md reports of a model's answers, through a running `serve`.

python answers.py URL endings|tuning|facts|schemas|tools [SETTINGS_AS_JSON]
"""

import json
import sys
from collections import Counter
from typing import Any

import jsonschema
import openai

RUNAWAY_TOKENS = 900
# The default sampling was chosen on these, which loop readily, and is reported on the next ones.
TUNING = [
    "Write a rap about coffee.",
    "Write a Python function that parses a CSV file.",
    "Write an HTML page for a flower shop.",
    "写一首关于春天的诗。",
    "Напиши стихотворение о весне.",
    "Plan a week of dinners.",
    "介绍一下北京。",
    "Write a long story about a dragon.",
]
OPEN = [
    "Write a poem about a mountain.",
    "Write a sonnet about time.",
    "Write a sea shanty.",
    "Write a nursery rhyme about a frog.",
    "List the rivers of Asia.",
    "List tools that a carpenter needs.",
    "Name as many vegetables as you can.",
    "Give me ideas for a team outing.",
    "Write a Python class for a bank account.",
    "Write a Java program that sorts numbers.",
    "Write a bash script that backs up a folder.",
    "Write CSS for a navigation bar.",
    "Schreibe ein Gedicht über den Wald.",
    "Comment préparer une soupe à l'oignon ?",
    "¿Qué puedo hacer en Barcelona?",
    "Scrivi una favola su una volpe.",
    "Расскажи о Байкале.",
    "请写一个关于月亮的故事。",
    "Tell me a story about a lost dog.",
    "Plan a three-day trip to Lisbon.",
]
FACTS = {
    "What is the capital of France?": "Paris",
    "What is the capital of Japan?": "Tokyo",
    "What is the capital of Italy?": "Rome",
    "Who wrote Romeo and Juliet?": "Shakespeare",
    "What is the largest planet in the solar system?": "Jupiter",
    "What is the chemical formula of water?": "H2O",
    "Who painted the Mona Lisa?": "Vinci",
    "What is the largest ocean?": "Pacific",
    "What language is spoken in Brazil?": "Portuguese",
    "Who developed the theory of relativity?": "Einstein",
}


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
TREE = record(name=TEXT, children={"type": "array", "items": {"$ref": "#"}, "maxItems": 2})
SCHEMAS: dict[str, dict[str, Any]] = {
    "a person": record(name=TEXT, age={**WHOLE, "minimum": 0, "maximum": 120}),
    "a review's mood": record(mood={"enum": ["good", "bad", None]}, sure={"type": "boolean"}),
    "three colours": {"type": "array", "items": TEXT, "minItems": 3, "maxItems": 3},
    "a meeting": record(day={**TEXT, "format": "date"}, room={**TEXT, "pattern": "^[A-F][0-9]$"}),
    "a price": {"type": "number", "exclusiveMinimum": 0, "maximum": 99.5},
    "a family tree": TREE,
    "an order": {
        **record(items={"type": "array", "items": {"$ref": "#/$defs/item"}, "minItems": 1}),
        "$defs": {"item": record(what={**TEXT, "maxLength": 12}, count={**WHOLE, "multipleOf": 5})},
    },
    "a shape": {"anyOf": [record(radius=WHOLE), record(width=WHOLE, height=WHOLE)]},
    "a point": {"type": "array", "prefixItems": [WHOLE, WHOLE, {"const": "é"}], "items": False},
    "some scores": {"type": "object", "additionalProperties": WHOLE},
}
TOOLS = {
    "get_weather": ("Get the current weather in a city", record(city=TEXT)),
    "set_timer": ("Start a countdown timer", record(minutes=WHOLE)),
    "send_email": ("Send an email", record(to=TEXT, body=TEXT)),
}
TOOL_CASES = {
    "What's the weather like in Lisbon?": ("get_weather", "city", "Lisbon"),
    "Is it raining in Nairobi right now?": ("get_weather", "city", "Nairobi"),
    "Set a timer for 12 minutes.": ("set_timer", "minutes", 12),
    "Email ada@example.com that I am late.": ("send_email", "to", "ada@example.com"),
}

client = openai.OpenAI(base_url=sys.argv[1], api_key="none", timeout=3600)
settings = json.loads(sys.argv[3]) if len(sys.argv) > 3 else {}


def ask(prompt: str, **fields: Any) -> Any:
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(model="", messages=messages, extra_body=fields | settings)


def endings(prompts: list[str]) -> object:
    answers = (ask(it, seed=seed, max_tokens=RUNAWAY_TOKENS) for seed, it in enumerate(prompts, 50))
    lengths = [answer.usage.completion_tokens for answer in answers]
    return {"runaways": lengths.count(RUNAWAY_TOKENS), "lengths": lengths}


def facts() -> object:
    return Counter(
        "right" if fact in ask(it, seed=seed, max_tokens=32).choices[0].message.content else it
        for it, fact in FACTS.items()
        for seed in range(3)
    )


def schemas() -> object:
    outcomes: Counter[str] = Counter()
    for what, schema in SCHEMAS.items():
        for seed in range(20):
            fields = {"json_schema": schema, "temperature": 1, "seed": seed, "max_tokens": 100}
            (choice,) = ask(f"Make up {what}, as JSON.", **fields).choices
            if choice.finish_reason != "length":
                value = json.loads(choice.message.content)
                jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
            outcomes[choice.finish_reason] += 1
    return outcomes


def tools() -> object:
    definitions = [
        {"type": "function", "function": {"name": name, "description": text, "parameters": schema}}
        for name, (text, schema) in TOOLS.items()
    ]
    outcomes = {}
    for prompt, (name, key, value) in TOOL_CASES.items():
        message = ask(prompt, tools=definitions, seed=0, max_tokens=100).choices[0].message
        calls = [
            (it.function.name, json.loads(it.function.arguments)) for it in message.tool_calls or []
        ]
        is_right = len(calls) == 1 and calls[0][0] == name and calls[0][1].get(key) == value
        outcomes[prompt] = "right" if is_right else calls or message.content
    return outcomes


MEASURES = {
    "endings": lambda: endings(OPEN),
    "tuning": lambda: endings(TUNING),
    "facts": facts,
    "schemas": schemas,
    "tools": tools,
}
print(MEASURES[sys.argv[2]]())
