"""Uses the installed package on the tiny checkpoint in `m`, and prints one answer as JSON."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

import ptero

PROMPT = "the cat"


def raises(kind: type[Exception], part: str, work: Callable[[], object]) -> None:
    try:
        work()
    except kind as error:
        assert part in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def check_export() -> None:
    report = ptero.export("m", "m.cpu.pte", backend="cpu", recipe="16a4w.toml", context=256)
    assert report["kl"] < 0.5, report
    raises(ptero.ExportError, "--colour", lambda: ptero.export("m", "x.pte", colour=1, quiet=True))
    raises(ptero.Error, "absent.pte", lambda: ptero.load("absent.pte"))


def check_answers(model: ptero.Model) -> ptero.Answer:
    def ask(_: int = 0) -> ptero.Answer:
        return model.generate(PROMPT, raw=True, temperature=0, max_tokens=8, logprobs=2)

    answer = ask()
    assert answer.prompt_tokens == model.count_tokens(PROMPT, raw=True)
    assert [it.top[0][0] for it in answer.logprobs] == answer.token_ids
    with ThreadPoolExecutor(4) as pool:
        assert all(it.token_ids == answer.token_ids for it in pool.map(ask, range(8)))
    stream = model.stream(PROMPT, raw=True, temperature=0, max_tokens=8)
    assert "".join(map(str, stream)) == stream.answer.text == answer.text
    # A model that may think first could do so to the end of the context.
    held = model.generate("Hi", regex="é😀", thinking=False)
    assert held.text == "é😀", held

    with model.stream(PROMPT, raw=True, ignore_eos=True) as stream:
        next(stream)
    assert stream.answer.stop in ("cancelled", "context_full")
    raises(ptero.SettingError, "min_p", lambda: model.generate("Hi", min_p=2))
    raises(ptero.ContextError, "256", lambda: list(model.stream("a b " * 300)))
    return answer


def check_chat(model: ptero.Model) -> None:
    chat = model.chat("Be brief.", max_tokens=4, seed=1)
    first = chat.send("Hi")
    assert chat.messages[-1]["content"] == first.text and chat.count_tokens() > first.prompt_tokens
    chat.save("state")
    expected = chat.stream("And?").answer
    model.generate("Something else", max_tokens=1)
    restored = model.restore("state", max_tokens=4, seed=1).send("And?")
    assert restored.token_ids == expected.token_ids and restored.reused_tokens > first.prompt_tokens
    raises(ptero.StateError, "no state", lambda: model.restore("m.cpu.pte"))


assert resources.files("ptero").joinpath("py.typed").is_file()
check_export()
with ptero.load("m.cpu.pte", threads=1) as loaded:
    assert (loaded.backend, loaded.context_length) == ("cpu", 256)
    print(json.dumps({"prompt": PROMPT, "token_ids": check_answers(loaded).token_ids}))
    check_chat(loaded)
raises(ptero.Error, "closed", lambda: loaded.generate("Hi"))
