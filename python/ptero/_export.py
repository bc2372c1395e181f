"""Exports through the `ptero` command, whose own process keeps a compiler's crash from yours."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import Any

from ._program import as_file, with_files
from ._types import Error, ExportError, Path

Option = Path | bool | int | float | Sequence[Path] | Sequence[int] | None

# The flags that take no value. Any other is told `true` or `false`, so a wrong name is refused.
_SWITCHES = {"accept_qnn_license", "emulator", "no_cache", "verbose"}
# The flags that take a list with commas. Any other is repeated for each item.
_WITH_COMMAS = {"context", "soc", "stop_ids"}


def export(model: Any, output: Path, *, quiet: bool = False, **options: Any) -> dict[str, Any]:
    """Exports a checkpoint's folder, a hub name, a `.pt2` file or a program from `torch.export` to
    `output`, and returns the report.

    Each option is a flag of `ptero export`: `soc="SM8650"` is `--soc SM8650`, `emulator=True` is
    `--emulator`, and a list gives a flag several values. Progress goes to stderr unless `quiet`.

    For a program, `calibration` may be the samples themselves: a dictionary with an array or a list
    for each input, or a list with the inputs of each call. `shape` may be a dictionary too.
    """
    with tempfile.TemporaryDirectory() as folder:
        return _run(as_file(model, output, folder), output, quiet, with_files(options, folder))


def _run(model: Path, output: Path, quiet: bool, options: dict[str, Option]) -> dict[str, Any]:
    command = [_command(), "export", "--json", f"--output={os.fspath(output)}"]
    command += [*_flags(options), "--", os.fspath(model)]
    log = []
    with (
        tempfile.TemporaryFile() as report,
        subprocess.Popen(
            command, stdout=report, stderr=subprocess.PIPE, encoding="utf-8", errors="replace"
        ) as process,
    ):
        try:
            for line in process.stderr or ():
                log.append(line)
                if not quiet:
                    sys.stderr.write(line)
        except BaseException:
            # The command removes its unfinished files on this signal.
            process.terminate()
            raise
        if process.wait() != 0:
            text = "".join(log)
            raise ExportError(text.partition("error: ")[2].strip() or text, process.returncode)
        report.seek(0)
        return json.load(report)


def _flags(options: dict[str, Option]) -> Iterator[str]:
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if name in _SWITCHES and isinstance(value, bool):
            if value:
                yield flag
        elif not isinstance(value, list | tuple):
            if value is not None:
                yield f"{flag}={_text(value)}"
        elif name in _WITH_COMMAS:
            yield f"{flag}={','.join(map(_text, value))}"
        else:
            yield from (f"{flag}={_text(item)}" for item in value)


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def _command() -> str:
    """The command that was installed with this package, whatever is on `PATH`."""
    for file in metadata.files("ptero") or ():
        if file.parts[-2:] == ("bin", "ptero"):
            return os.path.normpath(str(file.locate()))
    raise Error("the `ptero` command is missing from this package; install its wheel again")
