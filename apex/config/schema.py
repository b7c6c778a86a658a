"""Checks one section of settings against the dataclass that defines it."""

from dataclasses import fields
from decimal import Decimal
from functools import cache
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from apex.agents.settings import MAX_FLOAT
from apex.config.limits import brief
from apex.errors import UsageError

UNSET = "none"
"""How a setting without a value is written, since TOML has no null."""

_CONFIG = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


def validated(section: str, kind: type, options: dict[str, Any]) -> Any:
    options = dict(options)
    for option, value in options.items():
        if isinstance(value, str) and value.lower() == UNSET and "null" in _types(schemas(kind)[option]):
            options[option] = None
        if isinstance(value, bool) and _types(schemas(kind)[option]).isdisjoint(("boolean", None)):
            raise UsageError(f"{section}.{option} = {value!r} is not valid: it is not a switch")
    try:
        return _adapter(kind).validate_python([options])[0]
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].replace("Input", "it").replace(f"{Decimal(str(MAX_FLOAT)):f}", f"{MAX_FLOAT:g}")
        what = f"{section}.{first['loc'][1]} = {brief(first['input'])}" if first["loc"][1:] else f"[{section}]"
        raise UsageError(f"{what} is not valid: {cause.removeprefix('Value error, ')}") from None


def as_options(section: Any) -> dict[str, Any]:
    """In the types that JSON and TOML have."""
    options: dict[str, Any] = _adapter(section.__class__).dump_python([section], mode="json", warnings=False)[0]
    return {field.name: options[field.name] for field in fields(section) if field.init}


@cache
def schemas(kind: type) -> dict[str, dict[str, Any]]:
    """The JSON schema of each option."""
    try:
        schema = _adapter(kind).json_schema()
    except PydanticUserError as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise UsageError(
            f"{kind.__qualname__} may hold only numbers, text, switches, lists and tables: {cause}"
        ) from None
    properties: dict[str, Any] = schema["$defs"][schema["items"]["$ref"].rpartition("/")[2]].get("properties", {})
    return {field.name: properties[field.name] for field in fields(kind) if field.init}


def help_text(kind: type, option: str) -> str:
    """From the docstring under the option's field."""
    schema = schemas(kind)[option]
    choices = next((each["enum"] for each in (schema, *schema.get("anyOf", ())) if "enum" in each), None)
    one_of = f" One of: {', '.join(map(str, choices))}." if choices else ""
    return " ".join(f"{schema.get('description', '')}{one_of}".split())


def _types(schema: dict[str, Any]) -> set[str | None]:
    return {each.get("type") for each in schema.get("anyOf", [schema])}


@cache
def _adapter(kind: Any) -> TypeAdapter[list[Any]]:
    """Of a list, since pydantic takes no configuration for a bare dataclass."""
    return TypeAdapter(list[kind], config=_CONFIG)
