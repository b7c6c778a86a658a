import pytest

from apex.config.settings import Settings, dotted
from apex.config.sources import read_assignments, read_file, to_toml
from apex.errors import UsageError


def settings(*assignments, before=None):
    return Settings.from_values((before or {}) | read_assignments(list(assignments)))


@pytest.mark.parametrize("table", ["env.kwargs", "network.options"])
def test_a_dotted_name_sets_one_entry_of_an_inner_table(table):
    before = {table: {"a": {"b": 0, "c": 2}, "d": 3}}
    after = settings(f"{table}.a.b=1", f"{table}.e.f.g=x", before=before).values()[table]
    assert after == {"a": {"b": 1, "c": 2}, "d": 3, "e": {"f": {"g": "x"}}}
    assert before[table]["a"]["b"] == 0


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [('"a.b"', {"a.b": 1}), ("c.'a.b'.d", {"c": {"a.b": {"d": 1}}}), ("größe/x y", {"größe/x y": 1})],
)
def test_quotes_keep_a_dot_in_a_key(name, kwargs):
    assert settings(f"env.kwargs.{name}=1").env.kwargs == kwargs


def test_the_keys_of_a_python_dict_are_taken_as_they_are():
    kwargs = {"a.b": 1, '"': 2, "": 3, "c": {"d.e": 4}}
    assert Settings.from_values(dotted({"env.kwargs": kwargs})).env.kwargs == kwargs


def test_a_stored_key_with_a_dot_stays_and_is_set_in_quotes(tmp_path):
    stored = Settings.from_sections({"env": {"kwargs": {"a.b": 1}}})
    (tmp_path / "config.toml").write_text(to_toml(stored))
    assert stored.env.kwargs == {"a.b": 1}
    assert settings('env.kwargs."a.b"=1', before=read_file(tmp_path / "config.toml")) == stored


@pytest.mark.parametrize(
    ("name", "cause"), [("n.b", "n = 1 is not a table"), ("a..b", "one dot"), ('"a', "one dot"), ("", "one dot")]
)
def test_a_name_that_leads_nowhere_is_refused(name, cause):
    with pytest.raises(UsageError, match=cause):
        settings("env.kwargs.n=1", f"env.kwargs.{name}=2")


@pytest.mark.parametrize(
    ("text", "value"),
    [("False", False), (".5", 0.5), ("(1,2)", [1, 2]), ("[True]", [True]), ('"False"', "False"), ("007", "007")],
)
def test_an_argument_may_be_written_as_in_python(text, value):
    assert Settings.from_values(read_assignments([f"env.kwargs.x={text}"])).env.kwargs == {"x": value}


@pytest.mark.parametrize("text", ["None", "[None]"])
def test_none_does_not_reach_the_environment_as_text(text):
    with pytest.raises(ValueError, match="None"):
        Settings.from_values(read_assignments([f"env.kwargs.x={text}"]))
