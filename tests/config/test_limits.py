import json
import subprocess
import sys
import tomllib

import click
import pytest

from apex.cli import options
from apex.config.schema import MAX_CHARACTERS, MAX_DEPTH, load_toml
from apex.config.settings import Settings
from apex.config.sources import read_assignments, read_file, to_toml
from apex.errors import UsageError

DEEP_KEY = "a." * 15_000 + "a"

UNDER_A_CAP = """
import contextlib, io, json, multiprocessing, resource, sys
import psutil
import apex.launch.planning
from apex import train
from apex.cli import main
from apex.errors import UsageError

def set_cap():
    cap = psutil.Process().memory_info().vms + (300 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))

def command(arguments):
    try:
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            main(["config", *arguments])
    except SystemExit as end:
        return end.code, errors.getvalue()

cases = json.load(sys.stdin)
with multiprocessing.get_context("fork").Pool(1, set_cap, maxtasksperchild=1) as pool:
    results = dict(zip(cases, pool.map(command, cases.values(), chunksize=1)))
set_cap()
endless, doubled = [], ["x" * 1000]
endless.append(endless)
for _ in range(30):
    doubled = [doubled, doubled]
for case, value in {"endless": endless, "doubled": doubled, "digits": 10**5000, "text": "x" * 10**7}.items():
    try:
        train(settings={"env.kwargs": {"a": value}})
    except UsageError as error:
        results["call: " + case] = 2, f"{error}\\n"
print(json.dumps(results))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux obeys RLIMIT_AS")
def test_what_is_beyond_a_limit_is_refused_in_one_short_line_and_little_memory(tmp_path):
    texts = {
        "key": (f"{DEEP_KEY} = 1", "nested"),
        "quoted key": ('"a" . ' * 15_000 + "'a' = 1", "nested"),
        "heading": (f"[{DEEP_KEY}]", "nested"),
        "inline key": (f"env.kwargs = {{b = 1, {DEEP_KEY} = 1}}", "nested"),
        "lists": ("env.kwargs.a = " + "[" * 5000, "nested"),
        "tables": ("env.kwargs = " + "{a = " * 100 + "1" + "}" * 100, "nested"),
        "digits": ("run.steps = " + "9" * 5000, "digits"),
        "hexadecimal": ("run.steps = 0x" + "f" * 5000, "digits"),
        "name": ("a" * 30_000 + " = 1", "unknown setting"),
        "seed": (f"run.seed = {2**64}", "run.seed"),
        "count": ("run.steps = 1e400", "run.steps"),
    }
    commands = {"device": (["--config=/dev/zero"], "1 MiB"), "flag": ([f"--seed={2**64}"], "run.seed")}
    for case, (text, cause) in texts.items():
        (tmp_path / case).write_text(text)
        commands[f"file: {case}"] = [f"--config={tmp_path / case}"], cause
        if case not in ("heading", "quoted key"):
            commands[f"set: {case}"] = [f"--set={text}"], cause
    arguments = json.dumps({case: words for case, (words, _) in commands.items()})
    child = subprocess.run([sys.executable, "-c", UNDER_A_CAP], input=arguments, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    causes = {case: cause for case, (_, cause) in commands.items()} | {"call: endless": "nested"}
    causes |= {"call: doubled": "characters", "call: digits": "digits", "call: text": "characters"}
    results = json.loads(child.stdout)
    for case, cause in causes.items():
        code, message = results[case]
        assert (code, message.count("\n"), cause in message, len(message) < 400) == (2, 1, True, True), (case, message)


@pytest.mark.parametrize(
    "text", ['a = "{}"', "a = '{}'", 'a = """\\"""\n{}""""', "a = '''it's\n{}'''", "# {}", '"{}" = 1'], ids=range(6)
)
def test_dots_in_text_are_no_nesting(text):
    text = text.format(DEEP_KEY[:199]) + "\nb = [" + "0.5, " * 99 + "]\n"
    assert load_toml(text, "it") == tomllib.loads(text)
    with pytest.raises(UsageError, match="nested"):
        load_toml(f"{text}{DEEP_KEY[:199]} = 1", "it")


def test_a_run_can_read_back_the_largest_and_deepest_settings_that_it_takes(tmp_path):
    deepest = "env.kwargs" + ".a" * (MAX_DEPTH - 1)
    values = {deepest: 1, "env.kwargs.text": "\0" * ((MAX_CHARACTERS - 5000) // 4), "run.seed": 2**64 - 1}
    settings = Settings.from_values(values | {"run.steps": 2**63 - 1})
    (tmp_path / "config.toml").write_text(to_toml(settings))
    assert Settings.from_values(read_file(tmp_path / "config.toml")) == settings
    with pytest.raises(UsageError, match="nested"):
        Settings.from_values({f"{deepest}.a.a": 1})


@pytest.mark.parametrize(
    "assignment",
    [
        *(f"network.{name}=1e9" for name in ("width", "layers", "hidden", "impala_scale")),
        *(f"agent.{name}=1e9" for name in ("quantiles", "acting_quantiles", "cosines", "atoms")),
        *("dpg.policy_layers=[1e9]", "dpg.critic_layers=[1e9]", "r2d2.size=1e9", "learner.threads=1e9"),
        *("actor.threads=1e9", "optimizer.learning_rate=1e300", "agent.v_max=1e300", f"run.steps={2**63}"),
    ],
)
def test_a_size_that_nothing_could_hold_is_refused_with_its_limit(assignment):
    with pytest.raises(UsageError, match=rf"{assignment.partition('=')[0]} = .* less than or equal to"):
        Settings.from_values(read_assignments([assignment]))


def test_a_ratio_too_small_to_divide_by_is_refused():
    with pytest.raises(UsageError, match="at least 1e-9"):
        Settings.from_values({"replay.samples_per_insert": 1e-320})


def test_counts_and_seeds_of_options_end_where_those_of_settings_do():
    assert [options.count(text) for text in ("1e6", "1_000", str(2**63 - 1))] == [10**6, 1000, 2**63 - 1]
    for text in ("1e400", "1e999999999", str(2**63), "nan", "inf", "1.5", "0", "many"):
        with pytest.raises(click.BadParameter):
            options.count(text)
    with pytest.raises(click.BadParameter):
        options.SEED(str(2**64))
