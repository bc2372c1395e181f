"""Uses the server at OPENAI_BASE_URL as an app would, through OpenAI's own client."""

import json
from typing import Any

import jsonschema
import openai
import pydantic

client = openai.OpenAI(max_retries=0)
(MODEL,) = [model.id for model in client.models.list()]


def user(text: str) -> list[Any]:
    return [{"role": "user", "content": text}]


def check_stream() -> None:
    request: Any = {"model": MODEL, "messages": user("What is the capital of France?"), "seed": 1}
    whole = client.chat.completions.create(**request, max_tokens=12, logprobs=True, top_logprobs=2)
    text = whole.choices[0].message.content
    assert "Paris" in text, text
    assert "".join(it.token for it in whole.choices[0].logprobs.content) == text
    with client.chat.completions.stream(
        **request, stop=["aris"], stream_options={"include_usage": True}
    ) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        usage = stream.get_final_completion().usage
    assert len(pieces) > 1 and "".join(pieces) == text.partition("aris")[0], pieces
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1, usage

    completion = client.completions.create(model=MODEL, prompt="1, 2, 3, 4,", temperature=0)
    assert completion.choices[0].text.startswith(" 5, 6"), completion


class Capital(pydantic.BaseModel):
    country: str
    capital: str


def check_schema() -> None:
    question = user("What is the capital of France? Answer in JSON.")
    answer = client.chat.completions.parse(
        model=MODEL, messages=question, response_format=Capital, temperature=0, max_tokens=60
    )
    assert "Paris" in answer.choices[0].message.parsed.capital, answer


def check_tool() -> None:
    city = {"type": "string", "maxLength": 20}
    schema = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": schema}}]
    messages = user("What is the temperature in Oslo?")
    request: Any = {"model": MODEL, "messages": messages, "tools": tools, "temperature": 0}
    choice = {"type": "function", "function": {"name": "get_weather"}}
    with client.chat.completions.stream(**request, tool_choice=choice) as stream:
        first = stream.get_final_completion()
    (call,) = first.choices[0].message.tool_calls
    assert (first.choices[0].finish_reason, call.function.name) == ("tool_calls", "get_weather")
    jsonschema.validate(json.loads(call.function.arguments), schema)

    result = "The temperature in Oslo is 23 degrees."
    messages += [
        first.choices[0].message,
        {"role": "tool", "tool_call_id": call.id, "content": result},
    ]
    second = client.chat.completions.create(**request, tool_choice="none", max_tokens=60)
    assert "23" in second.choices[0].message.content, second


def check_errors() -> None:
    for caller, expected, param in [
        (client, openai.BadRequestError, "n"),
        (client.with_options(api_key="wrong"), openai.AuthenticationError, None),
    ]:
        try:
            caller.chat.completions.create(model=MODEL, messages=user("Hi"), n=2)
        except expected as error:
            assert error.param == param, error
        else:
            raise AssertionError(f"no {expected}")


check_stream()
check_schema()
check_tool()
check_errors()
