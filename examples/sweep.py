"""A sweep with Optuna, which ends poor trials early through the callback: python examples/sweep.py [TRIALS] [STEPS]"""

import sys
import time

import optuna

import apex

TRIALS = int(sys.argv[1]) if sys.argv[1:] else 10
STEPS = int(sys.argv[2]) if sys.argv[2:] else 60_000
FOLDER = time.strftime("runs/sweep-%Y%m%d-%H%M%S")


def objective(trial: optuna.Trial) -> float:
    settings = {
        "optimizer.learning_rate": trial.suggest_float("learning_rate", 1e-5, 1e-2, log=True),
        "agent.n_step": trial.suggest_int("n_step", 1, 10),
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


if __name__ == "__main__":
    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner(n_startup_trials=2))
    study.optimize(objective, n_trials=TRIALS)
    print(f"best: {study.best_value:.1f} with {study.best_params}. To see all: apex plot {FOLDER}")
