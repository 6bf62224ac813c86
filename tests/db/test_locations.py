"""Database URLs mean what their drivers say, and their passwords stay hidden."""

import pytest

from moetune.db.backends import parse_location
from moetune.db.store import Store
from moetune.errors import InputError
from moetune.runtime.sources import printable
from tests.samples import entry


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("postgresql://h1:5432,h2:5433/db", {"host": "h1,h2", "port": "5432,5433"}),
        ("postgresql:///db?host=h1:5432&host=h2:5433", {"host": "h1,h2", "port": "5432,5433"}),
        ("postgres://u:a%40SECRET@h/db", {"user": "u", "password": "a@SECRET"}),
        ("postgresql+psycopg2://u:a/SECRET@h/db", {"host": "h", "password": "a/SECRET"}),
        ("postgresql://u:a?SECRET@h/db", {"host": "h", "password": "a?SECRET"}),
        ("postgresql://u:SECRET?a=b@h/db", {"host": "h", "password": "SECRET?a=b"}),
        ("postgresql://h:1/db?password=a@SECRET", {"host": "h", "password": "a@SECRET"}),
        ("postgresql://u@h/db?sslpassword=SECRET", {"sslpassword": "SECRET"}),
    ],
)
def test_libpq_gets_its_options_and_no_name_shows_a_password(url, options):
    location = parse_location(url)
    assert (options | {"dbname": "db"}).items() <= location.options.items()
    assert "SECRET" not in location.name + printable(url)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://u:a@SECRET@h/db",
        "postgresql://h?password=a@SECRET",
        "postgresql://u:SECRET%zz@h/db",
        "postgresql://u:SECRET/db",
        "postgresql://h/db?SECRET",
        "u:SECRET@h://db",
    ],
)
def test_a_url_that_would_be_misread_is_refused_unquoted(url):
    with pytest.raises(InputError) as refusal:
        parse_location(url)
    assert "SECRET" not in str(refusal.value)


def test_sqlites_options_are_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Store("x.db") as store:
        store.offer([entry()])
    with Store("sqlite:///file:x.db?mode=ro&uri=true&timeout=1") as store:
        assert store.table().entries == (entry(),)
        with pytest.raises(InputError, match="readonly"):
            store.offer([entry(1)])
    assert not list(tmp_path.glob("file*"))
