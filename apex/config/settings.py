"""All of a run's settings. Each section is defined beside the part that uses it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from decimal import Decimal
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from apex.agents.settings import MAX_FLOAT, AgentSettings, DpgSettings, NetworkSettings, OptimizerSettings, R2d2Settings
from apex.config.conflicts import check_together
from apex.config.limits import brief, check_sizes
from apex.config.tables import TABLES, quoted, with_entry
from apex.envs.settings import AtariSettings, EnvSettings
from apex.roles.settings import (
    ActorSettings,
    CheckpointSettings,
    EvalSettings,
    LearnerSettings,
    ReplaySettings,
    RunSettings,
)
from apex.run.throttle import Throttle
from apex.store.errors import UsageError, suggest

Values = dict[str, Any]
"""Some or all settings, unchecked, by their full names such as "replay.capacity"."""


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True))
@dataclass(frozen=True)
class Settings:
    run: RunSettings
    env: EnvSettings
    atari: AtariSettings
    agent: AgentSettings
    dpg: DpgSettings
    r2d2: R2d2Settings
    network: NetworkSettings
    optimizer: OptimizerSettings
    replay: ReplaySettings
    learner: LearnerSettings
    actor: ActorSettings
    checkpoint: CheckpointSettings
    eval: EvalSettings

    @classmethod
    def from_values(cls, values: Values) -> "Settings":
        """Check the values. What they leave out has its default."""
        check_sizes(values)
        check_names(values)
        sections: dict[str, Values] = {section.name: {} for section in fields(cls)}
        for name, value in values.items():
            section, _, option = name.partition(".")
            if name.count(".") > 1:
                continue
            if isinstance(value, bool) and "boolean" not in str(
                _schemas()[name].get("anyOf") or _schemas()[name]["type"]
            ):
                raise UsageError(f"{name} = {value!r} is not valid: it is not a switch")
            sections[section][option] = _plain(name, value)
        for name, value in values.items():
            if name.count(".") > 1:  # One entry of a table.
                section, option, _ = name.split(".", 2)
                if isinstance(table := sections[section].get(option, {}), dict):
                    sections[section][option] = with_entry(table, name, _plain(name, value))
        try:
            settings = _adapter().validate_python(sections)
        except ValidationError as error:
            first = error.errors()[0]
            name = ".".join(map(str, first["loc"][:2]))
            cause = first["msg"].replace("Input", "it").replace(f"{Decimal(str(MAX_FLOAT)):f}", f"{MAX_FLOAT:g}")
            raise UsageError(f"{name} = {brief(first['input'])} is not valid: {cause}") from None
        check_sizes(settings.values())  # With the defaults, as they will be stored.
        check_together(settings.values(), _defaults())
        settings.throttle()
        return settings

    @classmethod
    def from_sections(cls, sections: Mapping[str, Any]) -> "Settings":
        return cls.from_values(dotted(sections))

    def sections(self) -> dict[str, Values]:
        """What is stored and shown, which leaves out the sections of other agents."""
        others = {"dpg", "r2d2"} - {self.agent.kind}
        return {name: section for name, section in asdict(self).items() if name not in others}

    def values(self) -> Values:
        return dotted(asdict(self))

    def throttle(self) -> Throttle:
        ratio, batch_size, flush = self.replay.samples_per_insert, self.learner.batch_size, self.actor.flush
        return Throttle(
            samples_per_insert=ratio,
            batch_size=batch_size,
            min_size=self.replay.min_size,
            flush=flush,
            slack=self.replay.slack or max(256, 4 * Throttle.narrowest_slack(ratio, batch_size, flush)),
            step_budget=self.run.steps,
        )


def dotted(sections: Mapping[str, Any]) -> Values:
    values: Values = {}
    for section, options in sections.items():
        if not isinstance(options, Mapping):
            values[str(section)] = options
        elif f"{section}.".startswith(TABLES):
            values |= {f"{section}.{quoted(str(key))}": value for key, value in options.items()}
        else:
            values |= {f"{section}.{name}": value for name, value in options.items()}
    return values


def check_names(values: Values) -> None:
    for name in values:
        if name not in _schemas() and not name.startswith(TABLES):
            raise UsageError(f"unknown setting {brief(name)}: {suggest(name, _schemas())}")


def _plain(name: str, value: Any) -> Any:
    """Settings are stored as JSON and as TOML, so they hold only what both can."""
    if isinstance(value, Mapping):
        return {str(key): _plain(f"{name}.{key}", inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(f"{name}.{index}", inner) for index, inner in enumerate(value)]
    if not isinstance(value, str | int | float) and (value is not None or name.count(".") > 1):
        raise UsageError(
            f"{name} = {brief(value)} is not valid: settings are numbers, text, switches, lists and tables"
        )
    return value


def help_text(name: str) -> str:
    schema = _schemas()[name]
    choices = next((option["enum"] for option in (schema, *schema.get("anyOf", ())) if "enum" in option), None)
    return " ".join(schema["description"].split()) + (f" One of: {', '.join(choices)}." if choices else "")


@cache
def _defaults() -> Values:
    return _adapter().validate_python({section.name: {} for section in fields(Settings)}).values()


@cache
def _adapter() -> TypeAdapter[Settings]:
    return TypeAdapter(Settings)


@cache
def _schemas() -> dict[str, dict[str, Any]]:
    """The JSON schema of each setting."""
    schema = _adapter().json_schema()
    sections = {name: entry["$ref"].rpartition("/")[2] for name, entry in schema["properties"].items()}
    return dotted({name: schema["$defs"][definition]["properties"] for name, definition in sections.items()})
