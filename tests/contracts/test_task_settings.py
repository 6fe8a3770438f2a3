"""What a task file may say, and that the refusals' names are the contracts' own."""

import re

import pytest

from pbftnet import ConfigError, read_toml
from pbftnet_chain import RULE_VERSIONS, ChainKey, Refusal
from pbftnet_chain.contracts.__main__ import FOLDER
from pbftnet_chain.task_settings import TaskTerms

FIRST_DOCUMENTED = 'rounds = 20\nbudget = "0.05 ether"\nbid_cap = "0.01 ether"\n'
ADDRESS = ChainKey(b"\1" * 32).address


@pytest.fixture
def read(tmp_path):
    def read(more=""):
        (tmp_path / "task.toml").write_text(FIRST_DOCUMENTED + more)
        return read_toml(tmp_path / "task.toml", TaskTerms)

    return read


def test_a_task_file_of_the_first_release_needs_no_change(read):
    terms = read('rule = "paper"\n[extra]\nlr = 0.1\n')
    assert (terms.trainers, terms.fee, terms.first_roster) == ({}, None, 3)
    assert (terms.rule_version, read().rule_version) == (1, RULE_VERSIONS["robust"])


def test_a_short_list_of_trainers_can_open_the_first_round(read):
    terms = read(f"[trainers]\n{ADDRESS.lower()} = 5000\n")
    assert (terms.trainers, terms.first_roster) == ({ADDRESS: 5000}, 1)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('rule = "Robust"', '"robust", "fedavg", "paper"'),
        ("rule = 3", "rule"),
        ("rule_version = 1", "this release has version 2"),
        ("[trainers]\nalice = 1", "not an address"),
        (f"[trainers]\n{ADDRESS} = 0", "trainers"),
        (f"[trainers]\n{ADDRESS} = 0.5", "trainers"),
        (f"[trainers]\n{ADDRESS} = 1\n{ADDRESS.lower()} = 2", "twice"),
        (f"[trainers]\n0x{'0' * 40} = 1", "nobody's"),
        ("[trainers]", "lists nobody"),
        (f"first_roster = 2\n[trainers]\n{ADDRESS} = 1", "no round would open"),
        (f'[extra]\nnotes = "{"x" * 16384}"', "16384 bytes"),
        ("[extra]\nlr = nan", "extra"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_is_named(read, text, complaint):
    with pytest.raises(ConfigError, match=complaint):
        read(text)


def test_every_refusal_of_the_contracts_has_a_name():
    source = "".join(path.read_text() for path in FOLDER.glob("*.vy"))
    assert set(re.findall(r'^ +assert .*, "(.+)"$', source, re.MULTILINE)) == set(Refusal)
