"""Prints why each answer on stdin is not valid under its schema, or null, as JSON."""

import json
import sys
from decimal import Decimal
from typing import Any

import jsonschema


def fault(schema: dict[str, Any], text: str) -> str | None:
    # In floats, 0.07 is no multiple of 0.01.
    number = Decimal if "multipleOf" in json.dumps(schema) else float
    exact = json.loads(json.dumps(schema), parse_float=number)
    checker = jsonschema.FormatChecker(["date", "ipv4", "uuid"])
    validator = jsonschema.Draft202012Validator(exact, format_checker=checker)
    errors = validator.iter_errors(json.loads(text, parse_float=number))
    return next((error.message for error in errors), None)


print(json.dumps([fault(schema, text) for schema, text in json.load(sys.stdin)]))
