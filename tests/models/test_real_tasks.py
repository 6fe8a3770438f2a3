"""The examples of docs/how-to/models.md, and weights in awkward forms, through real tasks."""

import asyncio
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
lazy from opacus.accountants import PRVAccountant

from pbftnet.local.supervisor import Supervisor
from pbftnet_chain import open_store, read_task_file
from pbftnet_learner import FlowerLearner, Learner, publish, save_weights
from pbftnet_learner.formats.container import BadFile
from pbftnet_learner.models import build_model
from pbftnet_learner.weights import encode_weights
from tests.chain.services import until
from tests.models.test_weights import LanguageModel, language_learner, plain
from tests.platform.conftest import devnet, idle_site, own_services_only, site  # noqa: F401
from tests.platform.sites import reach, until_status

# ruff: noqa: F811

EXAMPLES = Path(__file__).parents[2] / "examples" / "learning"
GWEI = 10**9


def example(path, monkeypatch, name=None):
    monkeypatch.syspath_prepend((EXAMPLES / path).parent)
    return runpy.run_path(EXAMPLES / path, run_name=name)


async def publish_file(site, folder, text):
    (folder / "task.toml").write_text(text)
    async with open_store(site.config, user="publisher") as store:
        return await publish(
            site.meta, store, site.publisher, *read_task_file(folder / "task.toml")
        )


async def run_task(site, task, learners, validation=None, bid=30 * GWEI, keys=None):
    """Checks that every learner is paid in every round, and gives the guide's metrics."""
    guiding = validation and site.guide(task, validation)
    if guiding:
        await until_status(task, lambda status: status.awaits_reference or status.reference)
    pairs = zip(keys or await site.new_trainers(len(learners)), learners, strict=True)
    earnings = await asyncio.gather(*(site.train(task, *pair, bid=bid) for pair in pairs))
    await site.check_settled_once(task, earnings)
    assert [each.claimed for each in earnings] == [task.settings.rounds * bid] * len(learners)
    assert not guiding or not any(file.verdict.reference for file in await site.verdicts(task))
    return guiding and await guiding


@pytest.mark.timeout(900)
async def test_a_pretrained_transformer_learns_through_its_adapters(site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    adapters = await asyncio.to_thread(example, "lora/adapters.py", monkeypatch, "__main__")
    names, keys = ("alice", "bob", "carol"), await site.new_trainers(3)
    sizes = [len(adapters["examples"](name)) for name in names]
    assert sizes == [120, 45, 15]
    listed = "".join(f"\n{key.address} = {size}" for key, size in zip(keys, sizes, strict=True))
    text = (EXAMPLES / "lora" / "task.toml").read_text()
    task = await publish_file(site, tmp_path, f"{text}\n[trainers]{listed}")
    *sites, validation = [await asyncio.to_thread(adapters[n]) for n in (*names, "validation")]
    metrics = await run_task(site, task, sites, validation, keys=keys)
    assert metrics[0]["accuracy"] < 0.55 < 0.65 < metrics[3]["accuracy"]

    final = safetensors.torch.load(await site.model(task))
    assert sum(each.numel() for each in final.values()) == 38_019
    module = adapters["build"]().eval()
    assert not module.load_state_dict(final, strict=False).unexpected_keys
    texts, labels = zip(*adapters["examples"]("publisher"), strict=True)
    tokenize = adapters["AutoTokenizer"].from_pretrained(adapters["PRETRAINED"])
    tokens = tokenize(texts, padding=True, truncation=True, max_length=16, return_tensors="pt")
    hits = module(**tokens).logits.argmax(1) == torch.tensor(labels)
    assert hits.float().mean().item() == pytest.approx(metrics[3]["accuracy"], abs=0.02)


class Waiting(Learner):
    """Keeps the rounds after `allowed` open."""

    allowed = 1

    def fit(self, assignment):
        asyncio.run(until(lambda: assignment.round <= self.allowed, timeout=600))
        return {name: values * 0.99 for name, values in assignment.weights.items()}


@pytest.mark.timeout(900)
@pytest.mark.filterwarnings("ignore::UserWarning")
async def test_a_private_trainer_who_is_killed_still_counts_every_step(site):
    folder, (alice, other) = site.config.folder, await site.new_trainers(2)
    alice.save(folder / "alice.json")
    weights = encode_weights(build_model("mlp", (1, 8, 8), 10))
    usual = {"budget": 100 * GWEI, "bid_cap": 50 * GWEI, "first_roster": 2, "rule": "fedavg"}
    task, waiting = await site.publish(weights, rounds=3, **usual), Waiting()
    site.train(task, other, waiting)
    async with Supervisor() as supervisor:
        command = [sys.executable, EXAMPLES / "private_trainer.py", task.address]
        place = (folder, os.environ | {"OMP_NUM_THREADS": "1"}, folder / "alice.log")
        first = await supervisor.start("alice", command, *place)
        await reach(task, 2)
        await first.kill()
        waiting.allowed = 3
        second = await supervisor.start("alice", command, *place)
        assert await second.wait() == 0, second.log.read_text()

    batches = 19  # 599 digits, 32 at a time
    accountant = PRVAccountant()
    accountant.history = [(1.0, 1 / batches, 3 * batches)]
    spent = float(re.search(r"ε = (\S+)", second.log.read_text())[1])
    assert spent == pytest.approx(accountant.get_epsilon(1e-5), abs=0.01)
    assert all(alice.address in file.verdict.payments for file in await site.verdicts(task))


def terms(rounds, rule="robust"):
    return f"""weights = "weights.safetensors"
        rounds = {rounds}
        rule = "{rule}"
        budget = "100 gwei"
        bid_cap = "50 gwei"
        first_roster = 2"""


async def test_a_plain_file_in_bfloat16_with_tied_weights_and_a_mask(site, tmp_path):
    torch.manual_seed(0)
    state = plain(LanguageModel().bfloat16())
    safetensors.torch.save_file(state, tmp_path / "weights.safetensors")
    task = await publish_file(site, tmp_path, terms(rounds=2, rule="fedavg"))
    learners = [language_learner(LanguageModel().to(each)) for each in (torch.bfloat16, None)]
    await run_task(site, task, learners)
    final = safetensors.torch.load(await site.model(task))
    assert torch.equal(final["mask"], state["mask"].float())
    assert torch.equal(final["head.weight"], final["embedding.weight"])
    assert not torch.allclose(final["head.weight"], state["head.weight"].float(), atol=0.05)


async def test_nothing_is_paid_for_weights_that_nobody_could_train(idle_site, tmp_path):
    state = nn.BatchNorm1d(2).state_dict() | {"running_var": -torch.ones(2)}
    safetensors.torch.save_file(state, tmp_path / "weights.safetensors")
    with pytest.raises(BadFile, match="variance 'running_var' is negative"):
        await publish_file(idle_site, tmp_path, terms(rounds=1))
    assert not await idle_site.meta.all_tasks() and not idle_site.stored()


@pytest.mark.flower
async def test_a_flower_app_trains_beside_a_client_and_guides(site, tmp_path, monkeypatch):
    torch.manual_seed(0)
    app, client = (example(f"flower_{kind}.py", monkeypatch) for kind in ("app", "client"))
    module = app["build"]()
    save_weights(module, tmp_path / "weights.safetensors")
    task = await publish_file(site, tmp_path, terms(rounds=3))
    alice, validation = (FlowerLearner(app["app"], node_config={"partition-id": n}) for n in (0, 2))
    metrics = await run_task(site, task, [alice, client["Client"]()], validation)
    assert metrics[0]["accuracy"] < 0.4 < 0.8 < metrics[3]["accuracy"]
