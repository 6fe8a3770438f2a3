from dataclasses import replace
from pathlib import Path

import pytest

from pbftnet import Committee, Config, ConfigError, Member, load_config, update_config
from pbftnet.config.file import advance_config, write_config
from pbftnet.protocol.wire.committee import MAX_MEMBERS

SAMPLE = (Path(__file__).parent / "format-1.toml").read_text(encoding="utf-8")
ACCOUNT = "0x" + "2" * 40


@pytest.fixture
def path(tmp_path):
    (folder := tmp_path / "mon comité").mkdir()
    (path := folder / "pbftnet.toml").write_text(SAMPLE, encoding="utf-8")
    return path


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_first_format_loads_however_it_was_saved(path, encoding, newline):
    path.write_text(SAMPLE, encoding=encoding, newline=newline)
    members = (
        Member(0, b"\xa0" * 32, "/ip6/2001:db8::1/tcp/7400", "0x" + "1" * 40),
        Member(4, b"\x44" * 32, "/dns/node.example.org/tcp/7400"),
    )
    assert load_config(path.parent) == Config(
        path=path,
        committee=Committee(b"\xc0" * 32, members),
        clients={"josé": b"\xcc" * 32},
        app="counter:Counter",
        listen={4: "/ip4/0.0.0.0/tcp/7400"},
        timeout=2.0,
        chain={"confirmations": 2},
    )


def test_a_written_file_reads_back_and_is_not_overwritten_by_accident(path):
    loaded = load_config(path)
    later = Committee(loaded.committee.id, loaded.committee.members, 3, 900, b"\x07" * 32)
    for config in (replace(loaded, committee=later), Config(path, loaded.committee)):
        with pytest.raises(ConfigError, match="exists already"):
            write_config(config)
        write_config(config, replace=True)
        assert load_config(path) == config


def test_an_observer_comes_is_promoted_and_keeps_its_operator_s_settings(path):
    config, observer = load_config(path), Member(7, b"\x77" * 32, "/dns/watcher/tcp/7400")
    assert advance_config(replace(config, observers=(observer,)))
    assert load_config(path) == replace(config, observers=(observer,))
    path.write_text(path.read_text().replace("id = 7", 'id = 7\nlisten = "/ip6/::/tcp/7400"'))
    config = load_config(path)
    write_config(copy := replace(config, path=path.with_name("copy.toml")))
    assert load_config(copy.path) == copy

    committee = Committee(config.committee.id, (*config.committee.members, observer), 1, 16)
    assert advance_config(promoted := replace(config, committee=committee, observers=()))
    assert load_config(path) == promoted
    assert "observers" not in path.read_text()


def test_update_keeps_comments_other_settings_and_the_mode(path):
    path.write_text(SAMPLE, encoding="utf-8-sig", newline="\r\n")
    path.chmod(0o600)
    update_config(path, accounts={4: ACCOUNT}, chain={"meta": ACCOUNT})
    config = load_config(path)
    assert config.committee.by_id[4].account == ACCOUNT
    assert config.chain == {"confirmations": 2, "meta": ACCOUNT}
    assert all(comment in path.read_text() for comment in ("# Replaced 1.", "# Kept by updates."))
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("accounts", [{9: ACCOUNT}, {4: "0x12"}])
def test_a_bad_update_leaves_the_file_alone(path, accounts):
    with pytest.raises(ConfigError):
        update_config(path, accounts=accounts)
    assert path.read_text(encoding="utf-8") == SAMPLE


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("timeout =", "timeuot =", "timeuot is not a setting. Did you mean timeout?"),
        ("address =", "adress =", "members[0].adress is not a setting. Did you mean address?"),
        ("format = 1", "format = 2\nnovelty = 1", "has format 2"),
        ("format = 1", "", "format is missing"),
        ("timeout = 2", "timeout = nan", "timeout"),
        ("timeout = 2", "timeout = 0", "timeout"),
        ("timeout = 2", "timeout = ", "line 5"),
        ("timeout = 2", "start = 5", "need an epoch"),
        ("id = 4", "id = 0", "id 0 appears twice"),
        ("id = 4", "id = true", "members[0].id"),
        ("44" * 32, "A0" * 32, "appears twice"),
        ("cc" * 32, "44" * 32, "appears twice"),
        ("44" * 32, "44", "members[0].public_key: this should be 64 hexadecimal digits"),
        ("/dns/node.example.org/", "/ip6/2001:DB8:0::1/", "appears twice"),
        ("/dns/node.example.org/tcp/7400", "localhost:7400", "is not an address"),
        ("node.example.org/tcp", "node.example.org/udp", "is not an address"),
        ("node.example.org/tcp/7400", "node.example.org/tcp/99999", "is not an address"),
        ("node.example.org", "node..org", "is not an address"),
        ("/dns/node.example.org/", "/ip4/0.0.0.0/", "others cannot dial"),
        ('"josé"', "Node-7", "kept for a member"),
        ('"josé"', '"../../x"', "cannot name a client"),
        ("[clients]", f'[clients]\n"JOSÉ" = "{"dd" * 32}"', "josé appears twice"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(path, old, new, message):
    path.write_text(SAMPLE.replace(old, new, 1), encoding="utf-8")
    with pytest.raises(ConfigError) as caught:
        load_config(path)
    assert message in str(caught.value)
    assert str(path) in str(caught.value)
    assert "\n" not in str(caught.value)


def test_too_many_members_are_refused(tmp_path):
    members = tuple(
        Member(id, bytes([id]) * 32, f"/ip4/127.0.0.1/tcp/{7400 + id}")
        for id in range(MAX_MEMBERS + 1)
    )
    with pytest.raises(ConfigError, match=f"at most {MAX_MEMBERS}"):
        write_config(Config(tmp_path / "pbftnet.toml", Committee(bytes(32), members)))


def test_a_missing_or_unreadable_file_says_what_to_do(path, tmp_path):
    with pytest.raises(ConfigError, match="pbftnet init"):
        load_config(tmp_path)
    path.write_text(SAMPLE, encoding="utf-16")
    with pytest.raises(ConfigError, match="Save it as UTF-8"):
        load_config(path)
