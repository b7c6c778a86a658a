"""All of a run's settings."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from apex.adders.nstep import transition_fields
from apex.adders.sequences import SequenceSpec, sequence_fields
from apex.agents.registry import built_in_traits, find_agent, find_traits
from apex.agents.settings import AgentSettings, NetworkSettings, OptimizerSettings
from apex.agents.traits import Traits
from apex.config.limits import brief, check_sizes
from apex.config.schema import as_options, schemas, validated
from apex.config.sections import (
    ActorSettings,
    CheckpointSettings,
    EvalSettings,
    LearnerSettings,
    ReplaySettings,
    RunSettings,
)
from apex.config.tables import TABLES, quoted, with_entry
from apex.core.spaces import EnvironmentSpec
from apex.envs.settings import REMOTE, AtariSettings, EnvSettings
from apex.envs.vector import SUCCESS
from apex.errors import UsageError, suggest
from apex.replay.blocks import Field
from apex.run.rate_limiter import RateLimiter

if TYPE_CHECKING:
    import torch

    from apex.agents.agent import Agent

Values = dict[str, Any]
"""Some or all settings, unchecked, by their full names such as "replay.capacity"."""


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
        traits = find_traits(kind)
        check_names((name for name in values if traits or not name.startswith(f"{kind}.")), kind=kind)
        options = _by_section(values)
        shared = {name: validated(name, each, options.pop(name, {})) for name, each in SHARED_SECTIONS.items()}
        own = options.pop(kind, {})
        if traits:  # Twice, so that a default that could not be read back is refused now.
            own = validated(kind, traits.Settings, as_options(validated(kind, traits.Settings, own)))
        settings = cls(**shared, own=own)
        check_sizes(settings.values())  # With the defaults, as they will be stored.
        if traits:
            settings._refuse_unread(options)
            traits.check_settings(settings.agent, settings.own)
        settings.throttle()
        if settings.actor.throttle_between_episodes and settings.actor.envs > 1 and settings.env.id != REMOTE:
            raise UsageError(
                "actor.throttle_between_episodes needs actor.envs = 1: several are never all between episodes"
            )
        settings._check_evaluation()
        return settings

    @classmethod
    def from_sections(cls, sections: Mapping[str, Any]) -> "Settings":
        return cls.from_values(dotted(sections))

    @property
    def traits(self) -> type[Traits]:
        return find_traits(self.agent.kind) or Traits

    def sections(self) -> dict[str, Values]:
        """What is stored and shown."""
        sections = {}
        for name in SHARED_SECTIONS:
            sections[name] = asdict(getattr(self, name))
            if name == "agent" and (own := self.own if isinstance(self.own, dict) else as_options(self.own)):
                sections[self.agent.kind] = own
        return sections

    def values(self) -> Values:
        return dotted(self.sections())

    def throttle(self) -> RateLimiter:
        ratio, batch_size, flush = self.replay.samples_per_insert, self.learner.batch_size, self.actor.flush
        return RateLimiter(
            samples_per_insert=ratio,
            batch_size=batch_size,
            min_size=self.replay.min_size,
            flush=flush,
            slack=self.replay.slack or max(256, 4 * RateLimiter.narrowest_slack(ratio, batch_size, flush)),
            step_budget=self.run.steps,
            copies=self.replay.goals_per_step,
        )

    def windows(self) -> SequenceSpec | None:
        """None for an agent that learns from transitions."""
        return self.traits.sequence_windows(self.agent, self.own)

    def item_fields(self, spaces: EnvironmentSpec) -> dict[str, Field]:
        return sequence_fields(spaces, windows) if (windows := self.windows()) else transition_fields(spaces)

    def make_agent(self, spaces: EnvironmentSpec, device: "torch.device") -> "Agent[Any]":
        return find_agent(self.agent.kind)(spaces, self.own, self.agent, self.network, device)

    def _check_evaluation(self) -> None:
        if self.run.stop_at_return is not None and not self.eval.share:
            raise UsageError("run.stop_at_return goes by evaluations, which eval.share = 0 turns off")
        key = self.eval.metric.removeprefix("info_")
        if self.eval.metric != "return" and key not in (SUCCESS, *self.env.info_last, *self.env.info_sum):
            raise UsageError(f"eval.metric = {self.eval.metric!r} needs {key!r} in env.info_last or env.info_sum")

    def _refuse_unread(self, other_agents: dict[str, Values]) -> None:
        """A setting that this agent does not read may be given, but only with its default."""
        others = {name: validated(name, section_class(name), options) for name, options in other_agents.items()}
        for section, given in ({name: getattr(self, name) for name in SHARED_SECTIONS} | others).items():
            for option, default in vars(type(given)()).items():
                name = f"{section}.{option}"
                if getattr(given, option) != default and not is_read(name, self.agent.kind):
                    raise UsageError(
                        f"{name} does not apply to agent.kind = {self.agent.kind!r}: "
                        "leave it out, or choose another agent or preset"
                    )


SHARED_SECTIONS: dict[str, Any] = {field.name: field.type for field in fields(Settings) if field.name != "own"}


def section_class(section: str) -> Any:
    """The dataclass of a shared section or an agent's own, or None."""
    return SHARED_SECTIONS.get(section) or ((traits := find_traits(section)) and traits.Settings)


def is_read(name: str, kind: str) -> bool:
    """Whether an agent of this kind has a use for a setting."""
    (section, _, option), traits = name.partition("."), find_traits(kind) or Traits
    if section == kind and section_class(kind):
        return option in schemas(section_class(kind))
    return section in SHARED_SECTIONS and not matches(name, traits.unread_settings)


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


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


def check_names(names: Iterable[str], *, kind: str | None = None) -> None:
    """Without the `kind` of agent, only the shared sections are checked, since an import may yet bring others."""
    for name in names:
        section, _, option = name.partition(".")
        if kind is None and section not in SHARED_SECTIONS:
            is_known = bool(option)
        else:
            is_known = name.startswith(TABLES) or ((found := section_class(section)) and option in schemas(found))
        if not is_known:
            sections = filter(section_class, (*SHARED_SECTIONS, *built_in_traits(), kind or section))
            known = [f"{each}.{option}" for each in sections for option in schemas(section_class(each))]
            raise UsageError(f"unknown setting {brief(name)}: {suggest(name, known)}")


def check_shared_sections(values: Values) -> None:
    """As far as that can be done before the preset and the agent are known."""
    for section, options in _by_section(values).items():
        if section in SHARED_SECTIONS and section != "agent":
            validated(section, SHARED_SECTIONS[section], options)


def _by_section(values: Values) -> dict[str, Values]:
    sections: dict[str, Values] = {}
    for name in sorted(values, key=lambda name: name.startswith(TABLES)):  # A table comes before its entries.
        section, _, option = name.partition(".")
        options, value = sections.setdefault(section, {}), _plain(name, values[name])
        if not name.startswith(TABLES):
            options[option] = value
        elif isinstance(table := options.get(option := option.partition(".")[0], {}), dict):
            options[option] = with_entry(table, name, value)
    return sections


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
