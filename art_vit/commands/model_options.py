"""Moved to art_vit.cli.model_flags."""

import json
from typing import Any

from art_vit.errors import UserError


def model_argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"Write --model-arg as NAME=VALUE, such as img_size=32, not {text!r}.")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except json.JSONDecodeError:
        return name, value
