"""The learning platform opens what release 0.1.0 stored."""

import json
import shutil

import torch

import pbftnet
from pbftnet_chain import open_store
from pbftnet_learner import Referee, TorchLearner
from pbftnet_learner.formats.model import read_model
from pbftnet_learner.trainer.journal import open_journal
from pbftnet_learner.verdict_file import VerdictFile
from tests.stored.committees import STORED, copy_committee, serving

TASK = json.loads((STORED / "learning/task.json").read_text())


async def test_a_model_store_gives_its_models_and_verdicts(tmp_path):
    async with open_store(copy_committee("learning", tmp_path), user="reader") as store:
        for settled in TASK["rounds"]:
            model = read_model(await store.get(settled["model"], max_bytes=1 << 20))
            assert model.tensors["weight"].shape == (3, 8)
            assert (
                sum((await VerdictFile.fetch(store, settled["verdict"])).verdict.payments.values())
                == 30
            )


def test_a_trainers_folder_gives_its_last_update_and_its_optimizer(tmp_path):
    folder = shutil.copytree(STORED / "learning/trainer", tmp_path / "trainer")
    with open_journal(
        folder, TASK["task"], "0x1a642f0E3c3aF545E7AcBD38b07251B3990914F1"
    ) as journal:
        entry = journal.read()
    assert (entry.round, entry.base) == (2, TASK["rounds"][0]["model"])
    module = torch.nn.Linear(8, 3)
    optimizer = torch.optim.Adam(module.parameters())
    TorchLearner(module, [], print, keep=[optimizer]).load(entry.learner)
    assert optimizer.state[module.weight]["step"] == 6


async def test_the_committees_data_folders_replay_whole(tmp_path):
    config, last = copy_committee("learning", tmp_path), TASK["rounds"][-1]
    async with serving(config, Referee), pbftnet.connect(config) as client:
        progress = (await client.query(None, timeout=None))[TASK["task"]]
    assert (progress["round"], progress["model"]) == (2, last["model"])
    assert progress["verdict"] == last["verdict"]


def test_an_empty_state_is_saved_as_the_first_release_saved_it():
    assert list(Referee().snapshot().items()) == [("format", 1), ("holdings", {}), ("cases", {})]
