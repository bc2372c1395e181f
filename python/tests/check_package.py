"""Uses the installed package on the tiny checkpoint in `m`, and prints one answer as JSON."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path

import ptero
from ptero._export import _flags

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
    raises(ptero.ExportError, "--colour", lambda: ptero.export("m", "x.pte", colour=False))
    raises(ptero.Error, "absent.pte", lambda: ptero.load("absent.pte"))


def check_export_options() -> None:
    def export(**options: bool | list[Path]) -> object:
        return ptero.export("m", "x.pte", quiet=True, backend="cpu", emulator=False, **options)

    raises(ptero.ExportError, "no SpinQuant checkpoint", lambda: export(spinquant=True))
    flags = _flags({"spinquant": False, "no_cache": False, "context": [8, 9], "seed": None})
    assert list(flags) == ["--spinquant=false", "--context=8,9"]
    Path("a,b.txt").write_text(PROMPT)
    missing = [Path("a,b.txt"), Path("absent.txt")]
    raises(ptero.ExportError, "absent.txt", lambda: export(calibration=missing))
    assert next(_flags({"calibration": missing})) == "--calibration=a,b.txt"


def check_speculation(expected: list[int]) -> None:
    with ptero.load("m.cpu.pte", draft=Path("m.cpu.pte"), threads=None) as model:
        answer = model.generate(PROMPT, raw=True, temperature=0, max_tokens=8)
    assert answer.token_ids == expected and answer.accepted_tokens > 0, answer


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
    try:
        model.generate("a b " * 300)
    except ptero.Error as error:
        assert error.fix and str(error).endswith(error.fix)
    first = answer.token_ids[:1]
    ended = model.generate(PROMPT, raw=True, stop_token_ids=first, reasoning_effort="low")
    assert not ended.token_ids and "reasoning_effort" in ended.notes[0], ended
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
    chat.save("state")
    Path("notes.txt").write_text("mine")
    raises(ptero.StateError, "notes.txt", lambda: chat.save("notes.txt"))
    assert Path("notes.txt").read_text() == "mine"


def check_module() -> None:
    with ptero.load_module("m.cpu.pte", threads=1) as module:
        assert module.backend == "cpu" and "kv_forward" in module.methods
        # This environment has no NumPy, which only turns arrays into such triples and back.
        raises(ptero.Error, "pip install numpy", module.call)
        call = module._native.call
        assert call("get_max_context_len", []) == [("i64", [], (256).to_bytes(8, "little"))]
        raises(ptero.SettingError, "got 1", lambda: call("kv_forward", [("u8", [1], b"x")]))
    raises(ptero.Error, "closed", lambda: call("kv_forward", []))


assert resources.files("ptero").joinpath("py.typed").is_file()
check_export()
check_export_options()
check_module()
with ptero.load("m.cpu.pte", threads=1) as loaded:
    assert (loaded.backend, loaded.context_length) == ("cpu", 256)
    token_ids = check_answers(loaded).token_ids
    print(json.dumps({"prompt": PROMPT, "token_ids": token_ids}))
    check_chat(loaded)
check_speculation(token_ids)
raises(ptero.Error, "closed", lambda: loaded.generate("Hi"))
