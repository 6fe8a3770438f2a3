"""The README and the library's pages do what they show."""

import ast
import re
import runpy
import shlex
import sys

import pytest

import pbftnet
from pbftnet.admin.bootstrap import free_addresses
from pbftnet.local.supervisor import COMMAND, Supervisor
from pbftnet_cli.main import COMMANDS
from tests.daemons.commands import run_process
from tests.examples.pages import PAGES, ROOT, blocks, save_tutorial_programs


@pytest.mark.parametrize(("page", "printed"), [("README.md", "10000\n"), ("simulation.md", "")])
async def test_the_program_runs(page, printed):
    [program] = blocks(page, "python")
    assert await run_process(sys.executable, "-c", program) == (0, printed, "")


async def test_the_guide_s_application_passes_the_tests_that_it_shows():
    bank, *_, unit_test, cluster_test = blocks("library.md", "python")
    program = bank + unit_test + cluster_test
    code = compile(program, "library.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    await eval(code, {"pbftnet": pbftnet})


async def test_the_library_tutorial_prints_what_it_shows(tmp_path):
    page = "tutorial-library.md"
    save_tutorial_programs(tmp_path)
    steps = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", "".join(blocks(page, "console")), re.M)
    assert len(steps) == 14
    async with Supervisor() as supervisor:
        for line, shown in steps:
            if line == "kill %1; wait":
                await supervisor.children[-1].stop()
                continue
            program, *arguments = shlex.split(line.removesuffix(" &"))
            argv = [*(COMMAND if program == "pbftnet" else [sys.executable]), *arguments]
            if line.endswith("&"):
                await supervisor.start(line, argv, tmp_path, log=tmp_path / "log")
                continue
            result = await run_process(*argv, cwd=tmp_path)
            fails = shown.startswith("pbftnet: ")
            assert result.code == fails, result
            assert (result.err if fails else result.out).startswith(shown.strip()), result
            if arguments[0] == "init":
                move_to_free_ports(tmp_path / "pbftnet.toml")


def move_to_free_ports(path):
    free = iter(free_addresses(4))
    path.write_text(re.sub(r"/ip4/127\.0\.0\.1/tcp/\d+", lambda _: next(free), path.read_text()))


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_every_command():
    reference = PAGES["commands.md"].read_text()
    assert [name for name in COMMANDS if f"`{name}" not in reference] == []


def test_the_reference_is_current_and_so_every_export_has_a_docstring():
    maker = runpy.run_path(next((ROOT / "docs").rglob("make_api.py")))
    assert maker["reference"]() == maker["PAGE"].read_text(), (
        "run python docs/reference/make_api.py"
    )
