"""A sweep with Optuna, which prunes on the score, and trains its finalists again on fresh seeds.

python examples/sweep.py [TRIALS] [STEPS]
"""

import sys
import time

import optuna

import apex

TRIALS = int(sys.argv[1]) if sys.argv[1:] else 10
STEPS = int(sys.argv[2]) if sys.argv[2:] else 60_000
FINALISTS, FRESH_SEEDS = 2, 3
FOLDER = time.strftime("runs/sweep-%Y%m%d-%H%M%S")


def objective(trial: optuna.Trial) -> float:
    settings = {
        "optimizer.learning_rate": trial.suggest_float("optimizer.learning_rate", 1e-5, 1e-2, log=True),
        "agent.n_step": trial.suggest_int("agent.n_step", 1, 10),
    }
    reported = {0}

    def report(progress: apex.Progress) -> None:
        """Trials are compared at the same tenths of their steps. If this raises, the run is saved and stopped."""
        if progress.score_env_steps and (tenth := 10 * progress.env_steps // STEPS) not in reported:
            reported.add(tenth)
            trial.report(progress.score, tenth)
            if trial.should_prune():
                raise optuna.TrialPruned

    results = apex.train("CartPole-v1", steps=STEPS, settings=settings, out=f"{FOLDER}/{trial.number}", callback=report)
    return results.score


def confirm(study: optuna.Study) -> None:
    """A trial's score is of one seed, and the highest of many is partly luck. Fresh seeds show what is left of it."""
    finished = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    finalists = sorted(finished, key=lambda trial: trial.value, reverse=True)[:FINALISTS]
    folders = [f"{FOLDER}-finalists/{trial.number}" for trial in finalists]
    for trial, folder in zip(finalists, folders, strict=True):
        apex.train("CartPole-v1", steps=STEPS, settings=trial.params, seed=1, seeds=FRESH_SEEDS, out=folder)
    for row in apex.compare(folders):
        print(f"{row['group']}: {row['score']:.1f}, worst seed {row['worst']:.1f}, {row['verdict']}")


if __name__ == "__main__":
    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner(n_startup_trials=2))
    study.optimize(objective, n_trials=TRIALS)
    confirm(study)
    print(f"To see all trials: apex plot {FOLDER}")
