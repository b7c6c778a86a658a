import pytest

from apex.errors import UsageError
from apex.store.address import check_name, connection_options, key, name_in, without_password


@pytest.mark.parametrize(
    "url",
    [
        "localhost:6379",
        "http://:hunter2@localhost",
        "redis://",
        "redis://:hunter2/x@localhost",
        "redis://:hunter2#x@localhost",
        "redis://:hunter2?x@localhost",
        "redis://:hunter2@localhost:port",
        "redis://:hunter2@localhost:99999",
        "redis://:hunter2@localhost/db",
        "redis://:hunter2@localhost?protocol=3",
        "redis://:hunter2@[::1",
        "unix://relative.sock",
    ],
)
def test_a_bad_url_is_refused_without_showing_its_password(url):
    with pytest.raises(UsageError, match="bad Redis URL") as refusal:
        connection_options(url)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://:hunter%2F2@localhost:1/3", "redis://localhost:1/3"),
        ("rediss://ann:hunter%2F2@localhost", "rediss://ann@localhost"),
        ("unix:///run/r.sock?db=2&password=hunter%2F2", "unix:///run/r.sock?db=2"),
    ],
)
def test_a_password_is_used_but_never_shown(url, shown):
    assert connection_options(url)["password"] == "hunter/2"
    assert without_password(url) == shown


@pytest.mark.parametrize("bad", ["", "a:b", "a*", "{a}", "a b", "a\n", "x" * 201])
def test_a_name_that_could_reach_into_another_prefix_is_refused(bad):
    with pytest.raises(UsageError, match="not a valid name"):
        check_name(bad)


def test_only_a_replays_own_key_gives_a_name():
    assert name_in(key("a.b", "replay").encode()) == "a.b"
    assert name_in(b"apex:someone:else:replay") is None
