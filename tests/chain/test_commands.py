"""The commands, from an empty folder to a paid round."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load, save

from pbftnet import found_committee, load_config, update_config
from pbftnet_chain import (
    Award,
    ChainKey,
    ChainSettings,
    Role,
    cid_of,
    local_member_keys,
    open_chain,
    open_meta,
    open_store,
)
from pbftnet_chain.deployment import _record_accounts
from pbftnet_cli.main import main
from tests.contracts.first_world import FirstWorld

WEIGHTS = save({"weight": np.zeros(3, np.float32)})
TRAINED = save({"weight": np.ones(3, np.float32)})
TASK = 'weights = "poids été.safetensors"\nrounds = 3\nbudget = "0.5 ether"\nbid_cap = "1 gwei"\n'


@pytest.fixture(scope="module")
def url():
    command = [sys.executable, "-m", "pbftnet_cli", "devnet", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.send_signal(signal.SIGTERM)
        assert "forgets everything" in process.stdout.read()
    assert process.returncode == 0


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["pbftnet", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            main()
        out, err = capsys.readouterr()
        assert bool(exited.value.code) == fails, err
        if fails:
            assert err.count("\n") == 1, err
            return err
        return json.loads(out) if "--json" in arguments else out.strip()

    return run


@pytest.fixture
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "le comité"
    found_committee(folder)
    (folder / "poids été.safetensors").write_bytes(WEIGHTS)
    monkeypatch.chdir(folder)
    return folder


async def settle_a_round(address):
    config, trainer = load_config(), ChainKey.load("trainer.json")
    async with open_meta(config) as meta:
        task, model = await meta.task(address), cid_of(b"sealed")
        await task.join(trainer)
        await task.upload(trainer, 1, model, 70)
        awards = [Award(trainer.address, 250_000_000, 70)]
        settlement = (await task.status()).settlement(
            epoch=0, model=model, plain_model=cid_of(TRAINED), awards=awards
        )
        signatures = [key.sign(settlement.digest()) for key in local_member_keys(config)]
        await task.stop(ChainKey.load("publisher.json"))
        receipt = await task.settle(trainer, settlement, signatures)
        await meta.finish_task(trainer, address)
        return receipt.block


def test_a_task_from_deployment_to_its_models_record(run, folder, url):
    (folder / "task.toml").write_text(f"\ufeff{TASK}first_roster = 1\n", newline="\r\n")
    assert "pbftnet deploy" in run("task", "list", fails=True)
    run("deploy", "--rpc", url, "--min-rounds", 1, "--min-trainers", 1)
    assert "deployed already" in run("deploy", fails=True)
    publisher, trainer = (run("account", "new", f"{n}.json") for n in ("publisher", "trainer"))
    publish = ("task", "publish", "task.toml", "--key", "publisher.json")
    assert "admit publisher" in run(*publish, fails=True)
    run("admit", "publisher", publisher)
    run("admit", "trainer", trainer)
    assert run("account", "show", "trainer.json", "--json")["roles"] == ["trainer"]

    published = run(*publish, "--json")
    task, escrow = published["task"], published["escrow"]
    assert escrow == 15 * 10**17 + published["fees"]
    balance = run("account", "show", publisher, "--json")["balance"]
    assert run(*publish, "--json") == published
    assert run("account", "show", publisher, "--json")["balance"] == balance
    assert "pbftnet task stop" in run("task", "refund", task, "--key", "publisher.json", fails=True)
    assert "round 1 of 3 waits for trainers" in run("task", "list")
    block = asyncio.run(settle_a_round(task))

    assert run("task", "list", "--json") == {"tasks": []}
    assert run("task", "list", "--all", "--json")["tasks"][0]["phase"] == "ended"
    assert run("claim", "--key", "trainer.json", "--json")["claimed"] == 70
    assert "nothing to claim" in run("claim", task, "--key", "trainer.json")
    assert "has ended" in run("task", "stop", task, "--key", "publisher.json")
    refund = ("task", "refund", task, "--key", "publisher.json", "--json")
    assert [run(*refund)["refunded"] for _ in range(2)] == [escrow - 70, 0]
    assert run("task", "show", task, "--json")["funds"]["paid"] == 70
    assert "Round 1: block" in run("task", "show", task)
    assert run("reputation", trainer, "--json")["overall"] == pytest.approx(1 / 9, abs=0.001)
    seen = run("reputation", trainer, "--publisher", publisher, "--json")
    assert seen["combined"] == pytest.approx(1 / 18, abs=0.001)

    get = ("model", "get", task, "--key", "publisher.json", "-o", "initial", "--round")
    run(*get, 0)
    assert "exists already" in run(*get, 0, fails=True)
    assert "not settled" in run(*get, 2, fails=True)
    assert load((folder / "initial").read_bytes())["weight"].tolist() == [0, 0, 0]
    (folder / "model.safetensors").write_bytes(TRAINED)
    proof = run("model", "verify", "model.safetensors", "--json")
    assert [proof[k] for k in ("owner", "task", "round", "block")] == [publisher, task, 1, block]
    assert "no settled round" in run("model", "verify", "initial", fails=True)


def test_weights_that_nobody_could_train_cost_nothing(run, folder, url):
    run("deploy", "--rpc", url)
    publisher = run("account", "new", "publisher.json")
    run("admit", "publisher", publisher)
    (folder / "task.toml").write_text(TASK)
    (folder / "poids été.safetensors").write_bytes(save({"weight": np.full(3, np.nan, np.float32)}))
    assert "weight" in run("task", "publish", "task.toml", "--key", "publisher.json", fails=True)
    assert run("account", "show", publisher, "--json")["balance"] == 1000 * 10**18
    assert not (folder / "store").exists()


async def use_the_first_contracts(url):
    """Gives their address, a task that has ended and one that has not."""
    update_config("pbftnet.toml", chain={"rpc": url})
    async with open_chain(ChainSettings(rpc=url)) as chain:
        first = await FirstWorld.deploy(chain, _record_accounts(load_config()))
        (publisher,) = await first.accounts(1, Role.PUBLISHER)
        trainers = await first.accounts(2, Role.TRAINER)
        publisher.save("publisher.json")
        trainers[0].save("trainer.json")
        tasks = [await first.task(publisher, trainers, [0.5, 1], rounds) for rounds in (1, 2)]
    async with open_store(load_config(), user="test") as store:
        await store.put(b"trained")
    return first.meta.address, *(task.address for task in tasks)


def test_money_and_models_of_the_first_contracts_stay_within_reach(run, folder, url):
    old, ended, running = asyncio.run(use_the_first_contracts(url))
    trainer, as_publisher = ChainKey.load("trainer.json").address, ("--key", "publisher.json")
    assert run("claim", running, "--key", "trainer.json", "--json")["claimed"] == 100
    assert f"deploy --from {old}" in run("admit", "trainer", trainer, fails=True)

    assert run("deploy", "--from", old, "--json")["meta"] != old

    assert run("account", "show", trainer, "--json")["roles"] == ["trainer"]
    assert run("reputation", trainer, "--json")["overall"] == pytest.approx(0.5, abs=0.001)
    assert run("task", "list", "--all").count("contracts of pbftnet 0.1") == 2
    assert run("claim", "--key", "trainer.json", "--json")["tasks"] == {ended: 100}
    assert run("task", "refund", ended, *as_publisher, "--json") == {"refunded": 800}
    assert "overdue" in run("task", "stop", running, *as_publisher)
    assert run("task", "show", ended, "--json")["model"] == cid_of(b"trained")
    run("model", "get", ended)
    assert run("model", "verify", "model.safetensors", "--json")["task"] == ended


def test_separate_operators_each_vote_and_a_stranger_discovers_them(run, folder, url, tmp_path):
    meta = run("deploy", "--rpc", url, "--json")["meta"]
    trainer, answers = ChainKey.generate().address, []
    for id in range(3):
        own = tmp_path / f"operator-{id}"
        (own / "keys").mkdir(parents=True)
        shutil.copy(folder / "keys" / f"node-{id}.chain.json", own / "keys")
        run("discover", meta, "--rpc", url, "--config", own / "pbftnet.toml")
        assert load_config(own).committee == load_config(folder).committee
        answers.append(run("admit", "trainer", trainer, "--config", own / "pbftnet.toml"))
    assert ["is an admitted" in answer for answer in answers] == [False, False, True]
    assert "is not a trainer" in run("admit", "trainer", trainer, "--remove")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (TASK + "upload_second = 5", "Did you mean upload_seconds?"),
        (TASK.replace('"0.5 ether"', "0.5"), "budget: an amount is"),
        (TASK.replace("1 gwei", "1 ether"), "bid_cap is above the budget"),
        (TASK.replace("poids été.safetensors", "task.toml"), "safetensors format"),
        (TASK.replace("poids", "no"), "cannot read"),
        (TASK + 'rule = "Robust"', 'the rules are "robust"'),
        (TASK + "alpha = nan", "alpha"),
        (TASK + f'[extra]\nnotes = "{"x" * 16384}"', "more than 16384 bytes"),
    ],
    ids=range(8),
)
def test_a_wrong_task_file_gets_one_line(run, folder, text, complaint):
    (folder / "task.toml").write_text(text)
    assert complaint in run("task", "publish", "task.toml", "--key", "none", fails=True)


def test_a_wrong_chain_table_gets_one_line(run, folder):
    original = (folder / "pbftnet.toml").read_text()
    for line, complaint in [
        ("confirmation = 3", "Did you mean confirmations?"),
        ("confirmations = -1", "a number of blocks"),
        ('rpc = "localhost:8545"', "looks like http"),
        ('store = "ipfs://127.0.0.1:5001"', "such as http://127.0.0.1:5001"),
        ('meta = "0x12"', "not an address"),
    ]:
        (folder / "pbftnet.toml").write_text(f"{original}\n[chain]\n{line}\n")
        assert complaint in run("task", "list", fails=True)
