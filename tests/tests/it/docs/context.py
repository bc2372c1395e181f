"""Runs the snippet in the file given, with the names that the docs take for granted."""

import sys
from pathlib import Path

import ptero

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}

with ptero.load("loaded.pte") as model:
    names = {
        "ptero": ptero,
        "model": model,
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": CITY}}],
        "run": lambda name, arguments: f"{name} of {arguments}: rain",
    }
    exec(compile(Path(sys.argv[1]).read_text(), sys.argv[1], "exec"), names)
