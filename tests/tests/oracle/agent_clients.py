"""Has each client, with its default settings, finish a tool loop and a structured answer."""

import asyncio
import json
import sys
from typing import Any

import agents
import langchain.agents
import langchain_core.exceptions
import langchain_openai
import openai
import pydantic
import pydantic_ai

MODEL = "local"
QUESTION = "What is the temperature in Oslo?"
CAPITAL = "What is the capital of France?"
asked: list[str] = []


def get_temperature(city: str) -> str:
    """Gives the temperature in a city."""
    asked.append(city)
    return f"It is 23 degrees in {city}."


class Capital(pydantic.BaseModel):
    country: str
    capital: str


class Weather(pydantic.BaseModel):
    city: str
    degrees: int


def assert_used_tool(answer: object) -> None:
    assert asked and "Oslo" in asked[0] and "23" in str(answer), (asked, answer)
    asked.clear()


class Arguments(pydantic.BaseModel):
    """Gives the temperature in a city."""

    city: str


def check_openai_chat() -> None:
    chat = openai.OpenAI().chat.completions
    tools = [openai.pydantic_function_tool(Arguments, name="get_temperature")]
    messages: list[Any] = [{"role": "user", "content": QUESTION}]
    message = chat.create(model=MODEL, messages=messages, tools=tools).choices[0].message
    messages.append(message)
    for call in message.tool_calls:
        result = get_temperature(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert_used_tool(
        chat.create(model=MODEL, messages=messages, tools=tools).choices[0].message.content
    )
    messages = [{"role": "user", "content": CAPITAL}]
    answer = chat.parse(model=MODEL, messages=messages, response_format=Capital)
    assert "Paris" in answer.choices[0].message.parsed.capital, answer


def check_openai_responses() -> None:
    # The client then checks every response and event against OpenAI's own types.
    responses = openai.OpenAI(_strict_response_validation=True).responses
    tools = [openai.pydantic_function_tool(Arguments, name="get_temperature")]
    with responses.stream(model=MODEL, input=QUESTION, tools=tools) as stream:
        first = stream.get_final_response()
    results = [
        {
            "type": "function_call_output",
            "call_id": item.call_id,
            "output": get_temperature(item.parsed_arguments.city),
        }
        for item in first.output
        if item.type == "function_call"
    ]
    with responses.stream(
        model=MODEL, previous_response_id=first.id, input=results, tools=tools
    ) as stream:
        assert_used_tool(stream.get_final_response().output_text)
    answer = responses.parse(model=MODEL, input=CAPITAL, text_format=Capital)
    assert "Paris" in answer.output_parsed.capital, answer


def check_openai_agents() -> None:
    agents.set_tracing_disabled(True)
    agent = agents.Agent(
        name="Assistant", model=MODEL, tools=[agents.function_tool(get_temperature)]
    )

    async def run() -> None:
        streamed = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in streamed.stream_events():
            pass
        assert_used_tool(streamed.final_output)
        # With tools and a schema together, the loop ends only if the model is shown the schema.
        result = await agents.Runner.run(agent.clone(output_type=Weather), QUESTION)
        assert_used_tool(result.final_output.degrees)

    asyncio.run(run())


def check_pydantic_ai() -> None:
    agent = pydantic_ai.Agent(f"openai:{MODEL}", tools=[get_temperature])
    assert_used_tool(agent.run_sync(QUESTION).output)
    answer = pydantic_ai.Agent(f"openai:{MODEL}", output_type=Capital).run_sync(CAPITAL).output
    assert "Paris" in answer.capital, answer


def check_langchain() -> None:
    model = langchain_openai.ChatOpenAI(model=MODEL)
    agent = langchain.agents.create_agent(model, tools=[get_temperature])
    state = agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})
    assert_used_tool(state["messages"][-1].content)
    answer = model.with_structured_output(Capital).invoke(CAPITAL)
    assert "Paris" in answer.capital, answer
    try:
        model.invoke("word " * 5000)
    except langchain_core.exceptions.ContextOverflowError:
        return
    raise AssertionError("no overflow")


for check in [
    check_openai_chat,
    check_openai_responses,
    check_openai_agents,
    check_pydantic_ai,
    check_langchain,
]:
    print(check.__name__, file=sys.stderr)
    check()
