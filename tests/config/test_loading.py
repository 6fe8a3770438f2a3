import sys

import pytest

from pbftnet import ConfigError
from pbftnet.loading import load_object


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "users_app.py").write_text("class Counter:\n    total = 7\n")
    (tmp_path / "users_typo.py").write_text("class Counter\n")
    yield
    sys.modules.pop("users_app", None)


def test_a_file_in_the_current_folder_is_a_module():
    assert load_object("users_app:Counter").total == 7
    assert load_object("users_app.py:Counter.total") == 7


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("users_app", "module:name"),
        ("users_app:Countr", "users_app.py has no Countr"),
        ("users_other:Counter", "No module named 'users_other'"),
        ("users_typo:Counter", "line 1"),
    ],
)
def test_a_wrong_reference_is_explained(reference, message):
    with pytest.raises(ConfigError, match=message):
        load_object(reference)
