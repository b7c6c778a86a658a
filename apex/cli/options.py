"""Options that several commands share."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from apex.config import preset_names
from apex.errors import UsageError
from apex.store.address import DEFAULT_URL

if TYPE_CHECKING:
    from apex.config.sources import Overrides

Command = Callable[..., None]

FOLDER = click.Path(file_okay=False, path_type=Path)
FILE = click.Path(dir_okay=False, path_type=Path)
SEED = click.IntRange(0, 2**64 - 1)


def duration(text: str | float) -> float:
    """Read a duration as seconds. As a click type, it is also given the default, which is a number."""
    from apex.config.sources import parse_duration

    try:
        return parse_duration(text) if isinstance(text, str) else text
    except UsageError as error:
        raise click.BadParameter(str(error)) from None


def count(text: str) -> int:
    """Read a positive whole number, which may be written as 1e6 or 1_000_000."""
    with suppress(InvalidOperation):
        number = Decimal(text)
        if 1 <= number < 2**63 and number == int(number):
            return int(number)
    raise click.BadParameter(f"{text!r} is not a whole number of at least 1 and below 2^63")


def redis_option(default: str = DEFAULT_URL) -> Callable[[Command], Command]:
    text = f"The server. [default: {default}]"
    return click.option("--redis", "url", metavar="URL", envvar="APEX_REDIS_URL", show_envvar=True, help=text)


def run_option(default: str = "default") -> Callable[[Command], Command]:
    text = f"The run's name on the server. [default: {default}]"
    return click.option("--run", "name", metavar="NAME", envvar="APEX_RUN", show_envvar=True, help=text)


wait_option = click.option(
    "--wait", type=duration, default=math.inf, help="How long to wait for a server or learner. [default: for ever]"
)
import_option = click.option(
    "--import",
    "imports",
    metavar="MODULE",
    multiple=True,
    help="Your code that registers environments, wrappers, encoders or agents.",
)
allow_change_option = click.option(
    "--allow-change", "allowed_changes", metavar="KEY", multiple=True, help="Resume, though this setting differs."
)
abandon_replay_option = click.option(
    "--abandon-replay", is_flag=True, help="Resume on this server, though the run's replay is on another."
)
demos_option = click.option(
    "--demos", metavar="SOURCE", multiple=True, help="Demonstrations to keep: a .npz file, or a Minari dataset's id."
)
clip_actions_option = click.option(
    "--clip-actions", is_flag=True, help="Clip recorded Box actions to their bounds, as environments do."
)
steer_option = click.option(
    "--steer", metavar="NAME", multiple=True, help="Let the run set this attribute of the environments, or call it."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
run_dir_argument = click.argument("run_dir", type=FOLDER, required=False)

_PRESETS = ", ".join(preset_names())
_FLAGS = {
    "env": "env.id",
    "preset": "run.preset",
    "steps": "run.steps",
    "stop_at_return": "run.stop_at_return",
    "time_limit": "run.time_limit",
    "seed": "run.seed",
    "device": "learner.device",
    "actor_device": "actor.device",
    "start_from": "run.start_from",
    "track": "run.track",
}
_SETTINGS_OPTIONS = (
    click.option("--env", metavar="ID", help="An id, module:Id, or remote for clients. [default: CartPole-v1]"),
    click.option(
        "--preset",
        metavar="NAME",
        help=f"The agent: {_PRESETS}. [default: by the environment and device]",
    ),
    click.option("--config", "config_file", type=FILE, help="A TOML file of settings."),
    click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help="One setting; see `apex config`."),
    click.option("--steps", type=count, help="End after this many environment steps. [default: the preset's]"),
    click.option("--stop-at-return", type=float, help="End once the score has reached this."),
    click.option("--time-limit", type=duration, help="End after this long, such as 48h."),
    click.option("--seed", type=int, help="Seeds the learner and the actors. [default: 0]"),
    click.option("--device", help="The learner's. [default: CUDA if it works, else the CPU]"),
    click.option("--actor-device", metavar="DEVICE", help="The actors', such as cuda. [default: the preset's]"),
    click.option("--start-from", metavar="PATH", help="Begin with the weights of this run's folder or checkpoint."),
    click.option("--track", type=click.Choice(["wandb", "mlflow"]), help="Also send the run to this tracker."),
    import_option,
)


def settings_options(command: Command) -> Command:
    """Add the options that say what to run. The command gets `load_overrides`, which reads them all."""

    @functools.wraps(command)
    def wrapped(config_file: Path | None, assignments: list[str], imports: list[str], **options: Any) -> None:
        given = {name: options.pop(flag) for flag, name in _FLAGS.items()}
        flags = {name: value for name, value in given.items() if value is not None}
        if options.pop("spaces_from_actor", False):
            flags["env.spaces_from_actor"] = True
        allowed = options.pop("allowed_changes", ())

        def load_overrides() -> "Overrides":
            from apex.config.sources import Overrides

            return Overrides.load(
                config=config_file, assignments=assignments, flags=flags, imports=imports, allowed_changes=allowed
            )

        command(load_overrides=load_overrides, **options)

    decorated: Command = wrapped
    for option in reversed(_SETTINGS_OPTIONS):
        decorated = option(decorated)
    return decorated
