"""What the page says of one run. It calls a run live only if its server has just said so."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from statistics import mean
from typing import Any

from apex.config.settings import dotted, is_read
from apex.config.sources import inline
from apex.envs.wrappers import is_built_in_wrapper
from apex.errors import ApexError
from apex.report.csv_log import last_row
from apex.report.history import History
from apex.report.text import actor_text, number_text, printable, score_text, status_facts
from apex.run.checkpoints import Checkpoint
from apex.run.ending import Ending
from apex.run.folder import RunFolder
from apex.run.manifest import RunManifest
from apex.run.status import Status
from apex.run.withheld import withhold

_LASTING_FACTS = ("score", "best", "steps", "frames", "return", "episodes", "updates", "replay", "kept", "warning")
_PAST_STATES = ("finished", "stopped", "failed")


@dataclass
class RunView:
    name: str
    state: str
    reason: str
    since: float | None = None
    """The Unix time at which it came to be so, if that is known."""
    facts: dict[str, str] = field(default_factory=dict)
    live_facts: dict[str, str] = field(default_factory=dict)
    """Those that are true only of this moment, such as rates. They are empty unless the run is live."""
    settings: dict[str, str] = field(default_factory=dict)
    delivered: dict[str, Any] | None = None
    """The score of the policy that the run delivers."""
    history: History = field(default_factory=History)

    @property
    def is_past(self) -> bool:
        return self.state in _PAST_STATES

    def no_longer_live(self, state: str, reason: str, since: float | None) -> "RunView":
        return RunView(self.name, state, reason, since, self.facts, {}, self.settings, self.delivered, self.history)

    def for_a_file(self) -> "RunView":
        """Nobody knows when a file is read, so it says what was, and not what is."""
        if self.is_past or self.state == "unknown":
            return self.no_longer_live(self.state, self.reason, self.since)
        return self.no_longer_live("unfinished", f"it was {self.state} when this was written", None)


def view_of_status(status: Status, manifest: RunManifest, history: History) -> RunView:
    facts = status_facts(status)
    name = facts.pop("run")
    del facts[status["state"]]
    lasting = {key: text for key, text in facts.items() if key.partition(" ")[0] in _LASTING_FACTS}
    live = {key: text for key, text in facts.items() if key not in lasting}
    lasting |= _history_facts(history)
    for actor in status["gone_actors"]:
        live[f"actor {actor['id']}"] = printable(actor_text(actor))
    view = RunView(name, status["state"], printable(status["reason"]), None, lasting, live)
    view.settings = shown_settings(manifest)
    view.delivered = status["best"]
    view.history = history
    if ending := status["ending"]:
        return view.no_longer_live(ending["state"], printable(ending["reason"]), ending["time"])
    return view


def view_of_folder(folder: RunFolder, history: History) -> RunView:
    """Describe a run from its files alone, as one whose server is gone."""
    view = RunView(folder.path.name, "unknown", "it is not training here, and its folder does not say why")
    view.history = history
    if ending := Ending.read(folder.ending):
        view.state, view.reason, view.since = ending.state, printable(ending.reason), ending.time
    elif folder.is_in_use_by("learner"):
        view.state, view.reason = "running", "a learner is using its folder"
    with suppress(ApexError, OSError):
        if newest := folder.checkpoints.header():
            view.name += f" ({newest.manifest.settings['env']['id']})"
            view.settings = shown_settings(newest.manifest)
            if score := Checkpoint.read(
                folder.checkpoints.path(folder.checkpoints.delivered()), header_only=True
            ).score:
                view.delivered = asdict(score)
                view.facts["best"] = score_text(view.delivered)
    row = last_row(folder.csv("metrics")) or {}
    for fact, column in (("steps", "env_steps"), ("updates", "learner_steps")):
        if row.get(column, "").isdecimal():
            view.facts[fact] = f"{int(row[column]):,}"
    view.facts |= _history_facts(history)
    return view


def _history_facts(history: History) -> dict[str, str]:
    facts = {"return": number_text(mean(history.last_returns))} if history.last_returns else {}
    if history.missing_episodes > 0:
        facts["curves"] = f"they lack {history.missing_episodes:,} episodes, which only the learner's folder may have"
    return facts


def shown_settings(manifest: RunManifest) -> dict[str, str]:
    return {name: inline(value) for name, value in public_settings(manifest).items()}


def public_settings(manifest: RunManifest) -> dict[str, Any]:
    """The settings that the agent reads, without the values that may be secret."""
    values = dotted(withhold(manifest, is_built_in_wrapper).settings)
    return {name: value for name, value in values.items() if is_read(name, values["agent.kind"])}
