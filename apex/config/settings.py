"""All of a run's settings: built from values by their full names, checked together, and compared on a resume."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from fnmatch import fnmatchcase
from typing import Any

from apex.adders.nstep import transition_fields
from apex.adders.sequences import SequenceSpec, sequence_fields
from apex.config.agents import (
    AGENTS,
    BUILT_IN_AGENTS,
    UNKNOWN_AGENT,
    AgentSettings,
    AgentSpec,
    NetworkSettings,
    OptimizerSettings,
)
from apex.config.schema import (
    AGENT_GROUPS,
    Tag,
    as_options,
    brief,
    check_sizes,
    option_tags,
    schemas,
    tagged,
    validated,
)
from apex.config.sections import (
    REMOTE,
    SUCCESS,
    ActorSettings,
    AtariSettings,
    CheckpointSettings,
    EnvSettings,
    EvalSettings,
    LearnerSettings,
    ReplaySettings,
    RunSettings,
)
from apex.core.spaces import EnvironmentSpec
from apex.errors import UsageError, suggest
from apex.replay.blocks import Field
from apex.run.rate_limiter import RateLimiter

Values = dict[str, Any]
"""Some or all settings, unchecked, by their full names such as "replay.capacity"."""
TABLES = ("env.kwargs.", "network.options.")
"""A name that begins so, such as env.kwargs.camera.width, sets one entry of a table and leaves the others."""

_TABLE_KEY = r""""(?:[^"\\]|\\.)*"|'[^']*'|[^."'][^.]*"""


@dataclass(frozen=True)
class Settings:
    run: RunSettings
    env: EnvSettings
    atari: AtariSettings
    agent: AgentSettings
    network: NetworkSettings
    optimizer: OptimizerSettings
    replay: ReplaySettings
    learner: LearnerSettings
    actor: ActorSettings
    checkpoint: CheckpointSettings
    eval: EvalSettings
    own: Any
    """The section that has the agent's name. It is an unchecked dict if this process lacks the agent's code."""

    @classmethod
    def from_values(cls, values: Values) -> "Settings":
        """Check the values. What they leave out has its default."""
        check_sizes(values)
        kind = str(values.get("agent.kind", AgentSettings.kind))
        if kind in (*SHARED_SECTIONS, "format", "versions"):
            raise UsageError(f"an agent cannot be named {kind!r}, which a config has another use for")
        agent_spec = AGENTS.get(kind)
        check_names((name for name in values if agent_spec or not name.startswith(f"{kind}.")), kind=kind)
        options = _by_section(values)
        shared = {name: validated(name, each, options.pop(name, {})) for name, each in SHARED_SECTIONS.items()}
        own = options.pop(kind, {})
        if agent_spec:
            own = validated(kind, agent_spec.settings_class, own)
            # Again as it will be stored, so that a default that could not be read back is refused now.
            own = validated(kind, agent_spec.settings_class, as_options(own))
        settings = cls(**shared, own=own)
        check_sizes(settings.values())  # With the defaults, as they will be stored.
        if agent_spec:
            settings._refuse_unread(options)
        settings._check_together()
        return settings

    @classmethod
    def from_sections(cls, sections: Mapping[str, Any]) -> "Settings":
        """Read what `sections` returned. What the agent does not read gets today's default, not the stored one."""
        values = dotted(sections)
        kind = str(values.get("agent.kind", AgentSettings.kind))
        unread = {name for name in values if tags_of(name) & AGENT_GROUPS and not is_read(name, kind)}
        return cls.from_values({name: value for name, value in values.items() if name not in unread})

    @property
    def agent_spec(self) -> AgentSpec:
        return AGENTS.get(self.agent.kind, UNKNOWN_AGENT)

    def sections(self) -> dict[str, Values]:
        """The settings by section, as they are stored and shown."""
        own = self.own if isinstance(self.own, dict) else as_options(self.own)
        sections = {}
        for name in SHARED_SECTIONS:
            sections[name] = asdict(getattr(self, name))
            if name == "agent" and own:
                sections[self.agent.kind] = own
        return sections

    def values(self) -> Values:
        return dotted(self.sections())

    def tagged(self, tag: Tag) -> list[str]:
        """The full names of the settings that have this tag, and that the agent reads."""
        kind = self.agent.kind
        classes = SHARED_SECTIONS | {kind: self.agent_spec.settings_class}
        names = [f"{section}.{option}" for section, each in classes.items() for option in tagged(each, tag)]
        return [name for name in names if is_read(name, kind)]

    @property
    def usual_envs(self) -> int:
        """The environments of an actor, unless timing its simulator shows a better number."""
        return self.actor.envs or max(self.actor.quick_envs, self.env.workers or 0)

    def rate_limiter(self, *, is_serial: bool = False) -> RateLimiter:
        """In a serial run nobody idles and no clock decides, so it keeps to the band's floor, and warms up in full."""
        ratio = self.replay.least_ratio
        floats = self.replay.samples_per_insert is None and not is_serial
        narrowest_slack = RateLimiter.min_error_buffer(ratio, self.learner.batch_size, self.actor.flush)
        return RateLimiter(
            samples_per_insert=ratio,
            ceiling=self.replay.max_samples_per_insert if floats else None,
            batch_size=self.learner.batch_size,
            min_size=self.replay.min_size,
            warm_up_seconds=None if is_serial else self.replay.warm_up_seconds,
            flush=self.actor.flush,
            error_buffer=self.replay.slack or max(256, 4 * narrowest_slack),
            step_budget=self.run.steps,
            copies=self.replay.goals_per_step,
        )

    def windows(self) -> SequenceSpec | None:
        """The shape of the agent's sequences, or None if it learns from transitions."""
        return self.own.windows(self.agent.n_step) if self.agent_spec.learns_from_sequences else None

    def item_fields(self, spaces: EnvironmentSpec) -> dict[str, Field]:
        windows = self.windows()
        return sequence_fields(spaces, windows) if windows else transition_fields(spaces)

    def _refuse_unread(self, other_agents: dict[str, Values]) -> None:
        """Refuse a setting that this agent does not read, unless it has its default."""
        others = {name: validated(name, section_class(name), options) for name, options in other_agents.items()}
        for section, given in ({name: getattr(self, name) for name in SHARED_SECTIONS} | others).items():
            for option, default in vars(type(given)()).items():
                name = f"{section}.{option}"
                if getattr(given, option) != default and not is_read(name, self.agent.kind):
                    raise UsageError(
                        f"{name} does not apply to agent.kind = {self.agent.kind!r}: "
                        "leave it out, or choose another agent or preset"
                    )

    def _check_together(self) -> None:
        """Refuse settings of different sections that are valid each alone, but not together."""
        if self.agent.head == "iqn" and Tag.Q_LEARNING not in self.agent_spec.reads:
            raise UsageError(f"a critic of {self.agent.kind} has no iqn head: set agent.head to scalar, c51 or qr")
        self.rate_limiter()  # It refuses a slack that is too narrow.
        if self.actor.throttle_between_episodes and self.actor.envs != 1 and self.env.id != REMOTE:
            raise UsageError(
                "actor.throttle_between_episodes needs actor.envs = 1: several are never all between episodes"
            )
        if self.run.stop_at_return is not None and not self.eval.share:
            raise UsageError("run.stop_at_return goes by evaluations, which eval.share = 0 turns off")
        key = self.eval.metric.removeprefix("info_")
        if self.eval.metric != "return" and key not in (SUCCESS, *self.env.info_last, *self.env.info_sum):
            raise UsageError(f"eval.metric = {self.eval.metric!r} needs {key!r} in env.info_last or env.info_sum")


SHARED_SECTIONS: dict[str, Any] = {field.name: field.type for field in fields(Settings) if field.name != "own"}


# Settings by their full names


def section_class(section: str) -> Any:
    """The dataclass of a shared section or of an agent's own, or None."""
    if section in SHARED_SECTIONS:
        return SHARED_SECTIONS[section]
    return AGENTS[section].settings_class if section in AGENTS else None


def tags_of(name: str) -> Tag:
    """The tags of a setting, or of the table that it is an entry of."""
    section, _, option = name.partition(".")
    found = section_class(section)
    return option_tags(found).get(option.partition(".")[0], Tag.NONE) if found else Tag.NONE


def is_read(name: str, kind: str) -> bool:
    """Whether an agent of this kind has a use for a setting."""
    section, _, option = name.partition(".")
    if section in SHARED_SECTIONS:
        return (tags_of(name) & AGENT_GROUPS) in AGENTS.get(kind, UNKNOWN_AGENT).reads
    return section == kind and kind in AGENTS and option in schemas(section_class(kind))


def is_structural(name: str, agent_spec: AgentSpec) -> bool:
    """Whether a setting shapes what a run of this agent stores."""
    tags = tags_of(name)
    return Tag.STRUCTURAL in tags or (Tag.IN_SEQUENCES in tags and agent_spec.learns_from_sequences)


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def check_names(names: Iterable[str], *, kind: str | None = None) -> None:
    """Refuse an unknown name, and suggest the nearest one.

    Without the `kind` of agent, only the shared sections are checked, since an import may yet bring others.
    """
    for name in names:
        section, _, option = name.partition(".")
        found = section_class(section)
        if kind is None and section not in SHARED_SECTIONS:
            is_known = bool(option)
        else:
            is_known = name.startswith(TABLES) or (found and option in schemas(found))
        if not is_known:
            sections = filter(section_class, (*SHARED_SECTIONS, *BUILT_IN_AGENTS, kind or section))
            known = [f"{each}.{option}" for each in sections for option in schemas(section_class(each))]
            raise UsageError(f"unknown setting {brief(name)}: {suggest(name, known)}")


def check_shared_sections(values: Values) -> None:
    """Check values as far as that can be done before the preset and the agent are known."""
    for section, options in _by_section(values).items():
        if section in SHARED_SECTIONS and section != "agent":
            validated(section, SHARED_SECTIONS[section], options)


def dotted(sections: Mapping[str, Any]) -> Values:
    """Flatten sections into values by their full names. Keys that are full names already stay as they are."""
    values: Values = {}
    for section, options in sections.items():
        if not isinstance(options, Mapping):
            values[str(section)] = options
        elif f"{section}.".startswith(TABLES):
            values |= {f"{section}.{_quoted(str(key))}": value for key, value in options.items()}
        else:
            values |= {f"{section}.{name}": value for name, value in options.items()}
    return values


def _quoted(key: str) -> str:
    return key if re.fullmatch(r"[\w-]+", key) else json.dumps(key, ensure_ascii=False)


def _by_section(values: Values) -> dict[str, Values]:
    """The inverse of `dotted`."""
    sections: dict[str, Values] = {}
    for name in sorted(values, key=lambda name: name.startswith(TABLES)):  # A table comes before its entries.
        section, _, option = name.partition(".")
        options = sections.setdefault(section, {})
        value = _plain(name, values[name])
        if name.startswith(TABLES):
            option, _, entry = option.partition(".")
            table = options.get(option, {})
            # What is not a table stays, for the schema to refuse.
            value = _with_entry(table, _table_keys(entry, name), value, name) if isinstance(table, dict) else table
        options[option] = value
    return sections


def _table_keys(entry: str, name: str) -> list[str]:
    """Split the path of a table's entry at its dots, except those in quotes."""
    keys = re.findall(_TABLE_KEY, entry)
    if keys and ".".join(keys) == entry:
        with suppress(json.JSONDecodeError):
            return [json.loads(key) if key[0] == '"' else key[1:-1] if key[0] == "'" else key for key in keys]
    raise UsageError(f'{brief(name)} is not a valid name: put one dot between keys, and quote one with dots, as "a.b"')


def _with_entry(table: dict[str, Any], keys: list[str], value: Any, name: str) -> dict[str, Any]:
    key, *rest = keys
    if not rest:
        return table | {key: value}
    inner = table.get(key, {})
    if not isinstance(inner, dict):
        raise UsageError(f"cannot set {name}, since {key} = {brief(inner)} is not a table: set {key} as a whole")
    return table | {key: _with_entry(inner, rest, value, name)}


def _plain(name: str, value: Any) -> Any:
    """Convert a value to what both JSON and TOML can hold, since settings are stored as both."""
    if isinstance(value, Mapping):
        return {str(key): _plain(f"{name}.{key}", inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(f"{name}.{index}", inner) for index, inner in enumerate(value)]
    is_unset = value is None and name.count(".") <= 1  # TOML has no way to write None inside a table or a list.
    if not (is_unset or isinstance(value, str | int | float)):
        raise UsageError(
            f"{name} = {brief(value)} is not valid: settings are numbers, text, switches, lists and tables"
        )
    return value


# Changes on a resume


def describe_changes(stored: Settings, wanted: Settings) -> dict[str, str]:
    """Words for each setting that differs, by its name. They leave out values that may be secret."""
    after = wanted.values()
    changes = {}
    for name, before in stored.values().items():
        if after.get(name, before) != before:
            changes[name] = name if Tag.SECRET in tags_of(name) else f"{name} from {before!r} to {after[name]!r}"
    return changes


def changes_the_score(stored: Settings, wanted: Settings) -> bool:
    """Whether the same policy could score differently after these changes."""
    return any(Tag.SCORING in tags_of(name) for name in describe_changes(stored, wanted))


def check_changes(stored: Settings, wanted: Settings, allowed: tuple[str, ...]) -> None:
    """Refuse a change to what is stored, and a change to the experiment unless `allowed` names the setting."""
    check_names(allowed)
    changes = describe_changes(stored, wanted)
    if structural := [text for name, text in changes.items() if is_structural(name, stored.agent_spec)]:
        raise UsageError(
            f"what the run has stored would no longer fit after changing {', '.join(structural)}: "
            "leave that as it was, or start a new run with another --out and --run"
        )
    if refused := [name for name in changes if Tag.OPERATING not in tags_of(name) and not matches(name, allowed)]:
        raise UsageError(
            f"resuming would change the experiment: {', '.join(changes[name] for name in refused)}. Start a new run "
            f"with another --out and --run, or add {' '.join(f'--allow-change {name}' for name in refused)}"
        )
