"""Weights & Biases and MLflow, behind one small interface. Both know a run by its id, so a resume continues it."""

import importlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from apex.config.sources import inline
from apex.run.ending import Ending

Values = Mapping[str, float]


class Tracker(Protocol):
    place: str
    """Where the run is tracked. A resume that finds another place sends everything again."""

    def log(self, points: list[tuple[int, float, Values]]) -> None:
        """Each point has its environment steps, its Unix time and its values."""

    def finish(self, ending: Ending, policy: Path | None, summary: Values) -> None: ...


class WeightsAndBiases:
    def __init__(self, run_id: str, name: str, settings: dict[str, Any], folder: Path) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        wandb = self._wandb = importlib.import_module("wandb")
        # By itself it would also send the command line, the output, the code and a description of the machine.
        private = wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        project = os.environ.get("WANDB_PROJECT", "apex")
        self._run = wandb.init(project=project, id=run_id, resume="allow", name=name, dir=folder, settings=private)
        self.place = f"{project}/{run_id}"
        self._run.config.update(settings, allow_val_change=True)
        self._run.define_metric("*", step_metric="env_steps")

    def log(self, points: list[tuple[int, float, Values]]) -> None:
        for env_steps, _, values in points:
            self._run.log({**values, "env_steps": env_steps})

    def finish(self, ending: Ending, policy: Path | None, summary: Values) -> None:
        self._run.summary.update(dict(summary))
        if policy:
            artifact = self._wandb.Artifact(f"policy-{self._run.id}", type="model")
            artifact.add_file(str(policy), name=policy.name)
            self._run.log_artifact(artifact)
        self._run.finish(exit_code=int(ending.state == "failed"))


class MLflow:
    def __init__(self, run_id: str, name: str, settings: dict[str, Any], folder: Path) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        mlflow = importlib.import_module("mlflow")
        self._entities = mlflow.entities
        client = self._client = mlflow.MlflowClient()
        experiment = mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", "apex")).experiment_id
        earlier = client.search_runs([experiment], f"tags.apex_id = '{re.sub(r'[^-_0-9a-zA-Z]', '', run_id)}'")
        run = earlier[0] if earlier else client.create_run(experiment, tags={"apex_id": run_id}, run_name=name)
        self.place = self._id = run.info.run_id
        client.update_run(self._id, "RUNNING")
        texts = {_key(name): value if isinstance(value, str) else inline(value) for name, value in settings.items()}
        known = run.data.params
        params = [self._entities.Param(name, text) for name, text in texts.items() if name not in known]
        # A parameter can never change, so what a resume has changed becomes a tag.
        tags = [self._entities.RunTag(name, text) for name, text in texts.items() if known.get(name, text) != text]
        client.log_batch(self._id, params=params, tags=tags)

    def log(self, points: list[tuple[int, float, Values]]) -> None:
        metrics = [
            self._entities.Metric(_key(name), value, int(1000 * moment), env_steps)
            for env_steps, moment, values in points
            for name, value in values.items()
        ]
        self._client.log_batch(self._id, metrics=metrics)

    def finish(self, ending: Ending, policy: Path | None, summary: Values) -> None:
        for name, value in summary.items():
            self._client.log_metric(self._id, name, value, step=int(summary["delivered/env_steps"]))
        if policy:
            self._client.log_artifact(self._id, str(policy))
        self._client.set_terminated(self._id, {"finished": "FINISHED", "failed": "FAILED"}.get(ending.state, "KILLED"))


def _key(name: str) -> str:
    """MLflow refuses most punctuation in a name."""
    return re.sub(r"[^\w./ -]|\.\.|//", "_", name)[:250]


TRACKERS: dict[str, Callable[[str, str, dict[str, Any], Path], Tracker]] = {"wandb": WeightsAndBiases, "mlflow": MLflow}
