"""The commands that make up a run."""

import shlex
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from apex.cli import options
from apex.core.files import absolute
from apex.errors import FormatError
from apex.launch.command import importing_torch, own_output, until_signalled
from apex.report.text import score_text
from apex.run.folder import RunFolder
from apex.store.address import without_password

if TYPE_CHECKING:
    from apex.config.sources import Overrides
    from apex.launch.options import TrainOptions
    from apex.launch.seeds import Plan


@click.command()
@options.settings_options
@options.allow_change_option
@options.abandon_replay_option
@options.demos_option
@options.clip_actions_option
@click.option("--out", type=options.FOLDER, help="For the results; a run in it is resumed. [default: runs/ENV-TIME]")
@click.option("--seeds", type=click.IntRange(1, 1000), help="Train so many seeds from --seed up, in folders of --out.")
@click.option("--at-once", type=options.count, help="The seeds that train at a time. [default: as many as fit]")
@options.steer_option
@click.option(
    "--actors",
    type=click.IntRange(0, 1024),
    help="[default: one a host for a slow simulator; else as many as fill half of this machine's cores, at most 8]",
)
@click.option(
    "--on", type=click.Choice(["ray", "slurm"]), help="Spread the run over a cluster, with actors on each host."
)
@click.option(
    "--on-option",
    "on_options",
    metavar="KEY=VALUE",
    multiple=True,
    help="What to ask of the cluster: any option of sbatch, or for Ray nodes, cpus and gpus.",
)
@click.option("--detach", is_flag=True, help="Submit the Slurm job, and leave it running.")
@click.option("--serial", is_flag=True, help="Run everything in one process: repeatable, and open to a debugger.")
@click.option(
    "--save-every", type=options.duration, help="Between saves of the replay. [default: 10s, doubling up to 5m]"
)
@options.redis_option("a private one")
@options.run_option("the folder's name")
@options.wait_option
def train(
    load_overrides: Callable[[], "Overrides"],
    abandon_replay: bool,
    demos: tuple[str, ...],
    clip_actions: bool,
    out: Path | None,
    seeds: int | None,
    at_once: int | None,
    steer: tuple[str, ...],
    actors: int | None,
    on: str | None,
    on_options: tuple[str, ...],
    detach: bool,
    serial: bool,
    save_every: float | None,
    url: str | None,
    name: str | None,
    wait: float,
) -> None:
    """Run a server, a learner and actors, on this machine or on a cluster."""
    if url and save_every:
        raise click.UsageError("--save-every is for the private server: with --redis, give it to `apex server`")
    with until_signalled("train", user_code=True) as stop:
        from apex.envs.isolation import CodeBundle
        from apex.launch import seeds as several
        from apex.launch.options import TrainOptions

        overrides = load_overrides()
        given = TrainOptions(
            overrides=overrides,
            out=out,
            demos=demos,
            clip_actions=clip_actions,
            steer=steer,
            actors=actors,
            serial=serial,
            steps_here=serial,
            url=url,
            name=name,
            wait=wait,
            save_every=save_every,
            abandon_replay=abandon_replay,
            on=on,
            on_options=dict(map(_key_and_value, on_options)),
            detach=detach,
        )
        if seeds or several.begun_in(out):
            plan = several.prepare(given, seeds, at_once)
            several.run_seeds(plan, CodeBundle(overrides.imports), stop)
            if not detach:
                _list_seeds(plan, given, at_once)
            return several.raise_failures(plan)
        runner = several.runner_of(given)
        spec, folder = runner.prepare(given)
        stop.resume_options = [f"--out={folder.path}"]
        if serial:
            with importing_torch():
                import apex.actor.build
                import apex.learner.build  # noqa: F401
        runner.run_training(given, spec, folder, CodeBundle(overrides.imports), stop, output=own_output())
        if folder.label() and not detach:
            _list_results(folder)
            _say(f"resume with  {shlex.join(_resume_command(folder, given))}")
    return None


@click.command()
@options.settings_options
@options.allow_change_option
@options.abandon_replay_option
@options.demos_option
@options.clip_actions_option
@click.option("--out", type=options.FOLDER, help="For the results; a run in it is resumed. [default: runs/RUN]")
@click.option(
    "--spaces-from-actor", is_flag=True, help="Let the first actor describe the environment, which is not here."
)
@options.redis_option()
@options.run_option()
@options.wait_option
def learner(
    load_overrides: Callable[[], "Overrides"],
    out: Path | None,
    abandon_replay: bool,
    demos: tuple[str, ...],
    clip_actions: bool,
    url: str | None,
    name: str | None,
    wait: float,
) -> None:
    """Create a run, or resume it, and train. Under torchrun, several processes train together."""
    with until_signalled("learner", user_code=True) as stop:
        from apex.demos.loading import add_demos
        from apex.envs.isolation import import_user_code
        from apex.launch.planning import plan_learner
        from apex.run.catalog import bring_replay
        from apex.run.connecting import RunAddress

        address = RunAddress.find(url, name, None, wait)
        overrides = load_overrides()
        with importing_torch():
            from apex.learner.build import run_learner, run_rank
            from apex.learner.ranks import open_ranks

        with open_ranks(stop) as ranks:
            if ranks.rank:
                import_user_code(overrides.imports)
                run_rank(ranks, address, stop)
                return
            folder = RunFolder(out or Path("runs", address.name))
            if not abandon_replay:
                bring_replay(folder, address.url, address.name, wait, stop)
            spec = plan_learner(overrides, folder, address, stop)
            add_demos(folder, demos, spec, clip_actions=clip_actions, stop=stop)
            run_learner(spec, address, folder, stop, ranks)
        _list_results(folder)


@click.command()
@click.option(
    "--id", "actor_id", type=click.IntRange(0, 10**9), help="Unique among the run's actors. [default: a free one]"
)
@click.option("--count", type=click.IntRange(1, 1024), help="Run and supervise this many, with ids from --id up.")
@click.option("--device", help="For the policy. [default: the run's actor.device]")
@options.steer_option
@options.import_option
@options.redis_option()
@options.run_option()
@options.wait_option
def actor(
    actor_id: int | None,
    count: int | None,
    device: str | None,
    steer: tuple[str, ...],
    imports: list[str],
    url: str | None,
    name: str | None,
    wait: float,
) -> None:
    """Join a run, and act in it. The settings come from the run."""
    role = "actor" if actor_id is None else f"actor {actor_id}"
    with until_signalled("actors" if count else role, deadline=12 if count else 9, user_code=not count) as stop:
        from apex.envs.isolation import CodeBundle
        from apex.launch.launchers import LocalLauncher
        from apex.launch.roles import RoleSpec, run_role
        from apex.launch.supervisor import run_actors
        from apex.run.connecting import RunAddress

        address = RunAddress.find(url, name, None, wait)
        spec = replace(RoleSpec.at(address, "actor"), actor_id=actor_id, device=device, actors_on_host=count or 1)
        spec = replace(spec, steer=steer)
        code = CodeBundle(tuple(imports))
        if count:
            with closing(LocalLauncher()) as launcher:
                run_actors(launcher, spec, count, code, stop)
        else:
            run_role(spec, code, stop)


@click.command()
@options.run_dir_argument
@click.option("--env", metavar="ID", help="A Gymnasium id, or module:Id. [default: CartPole-v1]")
@click.option("--envs", type=click.IntRange(1, 4096), default=16, show_default=True, help="How many to play at once.")
@click.option("--episodes", type=options.count, help="End after this many. [default: when the run ends]")
@click.option("--greedy", is_flag=True, help="Play for a score in evaluations.csv, and store nothing.")
@click.option("--seed", type=options.SEED, help="Seeds the environments. [default: a random one]")
@click.option("--id", "actor", type=click.IntRange(0), default=0, show_default=True, help='What "$actor" stands for.')
@click.option("--config", "config_file", type=options.FILE, help="A TOML file, of which it reads [env].")
@click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help="One setting, such as env.kwargs.town.")
@options.import_option
@options.redis_option()
@options.run_option()
@options.wait_option
def rollout(
    run_dir: Path | None,
    env: str | None,
    envs: int,
    episodes: int | None,
    greedy: bool,
    seed: int | None,
    actor: int,
    config_file: Path | None,
    assignments: list[str],
    imports: list[str],
    url: str | None,
    name: str | None,
    wait: float,
) -> None:
    """Play environments as a client of a run with --env remote. It needs no torch."""
    with until_signalled("rollout", deadline=9, user_code=True) as stop:
        from apex.config.sources import Overrides
        from apex.run.connecting import RunAddress
        from apex.tools.rollout import run_rollout

        flags = {"env.id": env} if env else {}
        overrides = Overrides.load(config=config_file, assignments=assignments, flags=flags, imports=imports)
        address = RunAddress.find(url, name, run_dir, wait)
        run_rollout(overrides, address, stop, envs=envs, episodes=episodes, greedy=greedy, seed=seed, actor=actor)


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), default=6379, show_default=True)
@click.option("--bind", metavar="ADDRESS", default="127.0.0.1", show_default=True, help="Any other needs a password.")
@click.option(
    "--password-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Holds a password that lets others in. [default: only you get in]",
)
@click.option(
    "--dir", "folder", type=options.FOLDER, help="Save here, and load from here. [default: runs/.server-PORT]"
)
@click.option("--max-memory", metavar="SIZE", help="Refuse inserts beyond this, such as 8gb. Nothing is evicted.")
@click.option("--save-every", type=options.duration, help="Between saves. [default: 10s, or 20 times what one takes]")
def server(
    port: int,
    bind: str,
    password_file: Path | None,
    folder: Path | None,
    max_memory: str | None,
    save_every: float | None,
) -> None:
    """Run a Redis that is set up for replay."""
    with until_signalled("server") as stop:
        from apex.launch.server import run_server

        run_server(
            stop,
            port=port,
            bind=bind,
            password_file=password_file,
            folder=folder,
            max_memory=max_memory,
            save_every=save_every,
        )


def _key_and_value(option: str) -> tuple[str, object]:
    """Read KEY=VALUE. A key alone is a switch, such as sbatch's `exclusive`."""
    key, equals, value = option.partition("=")
    return key, value if equals else True


def _list_results(folder: RunFolder) -> None:
    results = {
        "episodes": folder.csv("episodes"),
        "evaluations": folder.csv("evaluations"),
        "metrics": folder.csv("metrics"),
        "plot": folder.plot,
        "report": folder.report,
    }
    with suppress(FormatError):  # The learner has warned of a damaged one.
        results["checkpoint"] = folder.checkpoints.path(folder.checkpoints.delivered())
    for what, path in results.items():
        if path.is_file():
            _say(f"{what:<12} {_as_typed(path)}")


def _list_seeds(plan: "Plan", given: "TrainOptions", at_once: int | None) -> None:
    for seed in plan.seeds:
        best = seed.status and seed.status["best"]
        _say(f"{f'seed {seed.number}':<12} {'failed' if seed.failure else score_text(best) if best else 'no score'}")
    imports = [f"--import={module}" for module in given.overrides.imports]
    _say(f"compare with {shlex.join(['apex', 'eval', str(_as_typed(plan.folder.path)), *imports])}")
    words = _resume_command(plan.folder, given)
    if plan.seeds[-1].number - plan.seeds[0].number < len(plan.seeds):  # With gaps, they are those that have begun.
        words += ["--seed", str(plan.seeds[0].number), "--seeds", str(len(plan.seeds))]
    if at_once:
        words += ["--at-once", str(at_once)]
    if any(not RunFolder(seed.folder).label() for seed in plan.seeds):
        words += [word for source in given.demos for word in ("--demos", source)]
    if any(RunFolder(seed.folder).label() for seed in plan.seeds):
        _say(f"resume with  {shlex.join(words)}")


def _say(line: str) -> None:
    with suppress(OSError):  # The run has gone well, though nobody reads this.
        click.echo(line, own_output())


def _as_typed(path: Path) -> Path:
    """Make a path relative, if it lies in the folder where the command was started."""
    return path.relative_to(absolute()) if path.is_relative_to(absolute()) else path


def _resume_command(folder: RunFolder, given: "TrainOptions") -> list[str]:
    words = ["apex", "train", "--out", str(_as_typed(folder.path))]
    if given.url:
        words += ["--redis", without_password(given.url)]
    for module in given.overrides.imports:
        words += ["--import", module]
    for name in given.steer:
        words += ["--steer", name]
    if given.on:
        words += ["--on", given.on]
    for key, value in given.on_options.items():
        words += ["--on-option", key if value is True else f"{key}={value}"]
    return words
