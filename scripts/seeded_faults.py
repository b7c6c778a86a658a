"""Seeds real faults into a scratch copy of the tree, one at a time, and shows which test catches each.

    python -m scripts.seeded_faults              # all of them
    python -m scripts.seeded_faults no-fence     # only those that are named

Only the tests of a plain `scripts/test.sh` count, and not those marked `full`. A test has caught a fault if it fails
with the fault and passes without it. The script exits with 0 only if every fault is caught.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Fault:
    name: str
    path: str
    """The file to change, within apex/."""
    right: str
    """Text that is in the file exactly once."""
    wrong: str
    """What takes its place."""
    likeliest: str
    """The file or folder within tests/ to try first. It only saves time, since all other tests follow."""


FAULTS = [
    Fault(
        "no-bootstrap-at-truncation",
        "envs/gym.py",
        "observation, terminated=bool(terminated))",
        "observation, terminated=is_over)",
        "envs/test_gym.py",
    ),
    Fault(
        "client-terminal-ignored",
        "remote/open_episodes.py",
        "Arrival(episode, reward, is_last, terminated,",
        "Arrival(episode, reward, is_last, False,",
        "remote",
    ),
    Fault(
        "wrong-n-step-discount",
        "adders/adder.py",
        "self._powers[spans]",
        "self._powers[spans.clip(0, 1)]",
        "adders/test_nstep.py",
    ),
    Fault(
        "undiscounted-n-step-return",
        "adders/adder.py",
        "tile(self._powers[:-1]",
        "tile(np.ones(n)",
        "adders/test_nstep.py",
    ),
    Fault(
        "rewards-not-shaped",
        "actor/loop.py",
        "step.shape_rewards(self.shape_rewards)",
        "pass",
        "actor/test_serial_run.py",
    ),
    Fault(
        "last-steps-lost-at-a-stop",
        "actor/loop.py",
        "self._store(self.adder.finish())\n        self.outbox.close_evaluation()",
        "self.outbox.close_evaluation()",
        "actor/test_serial_run.py",
    ),
    Fault("actor-keeps-old-weights", "actor/loop.py", "self.weights.refresh()", "pass", "actor/test_serial_run.py"),
    Fault("doubled-insert", "replay/lua/insert.lua", "if sequence <= last_sequence then", "if false then", "replay"),
    Fault("no-fence", "replay/lua/shard.lua", "if holder ~= '' and", "if false and", "run/test_lease.py"),
    Fault("stale-priority-accepted", "replay/lua/update.lua", "counter >= oldest and ", "", "replay"),
    Fault(
        "wrong-importance-weights",
        "replay/sampler.py",
        "/ probabilities) ** beta",
        "/ probabilities) ** -beta",
        "replay",
    ),
    Fault(
        "importance-weights-unused",
        "agents/trainer.py",
        "(found.per_item * weights).mean()",
        "found.per_item.mean()",
        "agents/test_trainer.py",
    ),
    Fault(
        "no-target-update",
        "agents/trainer.py",
        "tau = self._settings.target_rate",
        "tau = 0.0",
        "agents/test_trainer.py",
    ),
    Fault(
        "optimizer-not-restored",
        "agents/trainer.py",
        "optimizer.restore(with_prefix(state, _prefix(name)))",
        "pass",
        "agents/test_trainer.py",
    ),
    Fault("no-double-q", "agents/dqn.py", "if self._common.double:", "if False:", "agents/test_trainer.py"),
    Fault(
        "entropy-bonus-reversed",
        "agents/sac.py",
        "bonus=-temperature * log_probs",
        "bonus=temperature * log_probs",
        "agents/test_sac.py",
    ),
    Fault(
        "recurrent-state-not-reset", "agents/policy.py", "self._all.states[ended] = 0", "pass", "agents/test_r2d2.py"
    ),
    Fault(
        "priorities-not-written",
        "learner/loop.py",
        "self.dataset.update_priorities(batches, priorities.clip(min=self.replay.priority_floor))",
        "pass",
        "learner/test_loop.py",
    ),
    Fault(
        "best-not-kept",
        "learner/selection.py",
        "if score and not (rival and rival.beats(score)):",
        "if score:",
        "learner/test_selection.py",
    ),
    Fault(
        "secret-in-a-checkpoint",
        "learner/checkpointing.py",
        "withhold(checkpoint.manifest, is_built_in_wrapper)",
        "checkpoint.manifest",
        "run/test_withheld.py",
    ),
    Fault(
        "limiter-off",
        "run/rate_limiter.py",
        'return "the learner to catch up" if',
        "return None if",
        "run/test_rate_limiter.py",
    ),
    Fault(
        "steps-counted-twice",
        "run/lua/report.lua",
        "if tonumber(ARGV[5]) > lease.sequence then",
        "if true then",
        "run/test_lease.py",
    ),
    Fault(
        "migration-skipped",
        "core/migrations.py",
        'manifest["settings"].setdefault(section, {}).setdefault(option, value)',
        "pass",
        "core/test_migrations.py",
    ),
    Fault(
        "password-shown", "store/address.py", "parts.netloc.rpartition('@')[2]", "parts.netloc", "store/test_address.py"
    ),
]


def check_faults_fit(faults: list[Fault]) -> None:
    """Exit with a line for each fault that no longer fits the source."""
    complaints = []
    for fault in faults:
        path = ROOT / "apex" / fault.path
        count = path.read_text().count(fault.right) if path.exists() else 0
        if count != 1:
            complaints.append(f"{fault.name}: apex/{fault.path} has {fault.right!r} {count} times, and not once")
        if not (ROOT / "tests" / fault.likeliest).exists():
            complaints.append(f"{fault.name}: there is no tests/{fault.likeliest}")
    if complaints:
        sys.exit("\n".join([*complaints, "Fit these faults to the code again, in scripts/seeded_faults.py."]))


def copy_tree(scratch: Path) -> None:
    """Copy the files that git does not ignore, as they are now."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(command, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, scratch / name)


def first_failure(tree: Path, *arguments: str) -> str | None:
    """Run pytest on the code in `tree`, and return the id of the first test that fails."""
    command = [sys.executable, "-m", "pytest", "--exitfirst", "-m", "not full", "-qq", "--tb=no", "-rfE", *arguments]
    # Cached bytecode goes by a file's size and its second of change, so it could outlast a fault.
    variables = os.environ | {"PYTHONPATH": str(tree), "PYTHONDONTWRITEBYTECODE": "1"}
    result = subprocess.run(command, cwd=tree, env=variables, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        return None
    failure = re.search(r"^(?:FAILED|ERROR) (\S+::\w+(?:\[.*?\])?)(?: - |$)", result.stdout, re.MULTILINE)
    if failure is None:
        sys.exit(f"pytest could not run the tests:\n{result.stdout}{result.stderr}")
    return failure[1]


def find_catcher(fault: Fault, tree: Path) -> str | None:
    """Return the id of a test that catches the fault. Afterwards `tree` is as it was."""
    path, likeliest = tree / "apex" / fault.path, f"tests/{fault.likeliest}"
    source = path.read_text()
    path.write_text(source.replace(fault.right, fault.wrong))
    test = first_failure(tree, likeliest) or first_failure(tree, "--numprocesses=4", f"--ignore={likeliest}")
    path.write_text(source)
    return test


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="FAULT", help=", ".join(fault.name for fault in FAULTS))
    names = parser.parse_args().names
    if unknown := set(names) - {fault.name for fault in FAULTS}:
        parser.error(f"there is no fault named {', '.join(sorted(unknown))}: --help lists them")
    faults = [fault for fault in FAULTS if fault.name in names or not names]
    check_faults_fit(faults)

    catchers = []
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch)
        copy_tree(tree)
        for fault in faults:
            test = find_catcher(fault, tree)
            print(f"{fault.name}: {test or 'MISSED'}", flush=True)
            if test:
                catchers.append(test)
        if catchers and (broken := first_failure(tree, *catchers)):
            sys.exit(f"{broken} also fails without any fault, so it has caught nothing: mend that first")
    print(f"{len(catchers)} of {len(faults)} faults were caught")
    sys.exit(0 if len(catchers) == len(faults) else 1)


if __name__ == "__main__":
    main()
