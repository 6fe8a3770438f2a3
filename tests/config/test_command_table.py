import subprocess
import sys
from types import SimpleNamespace

import pytest

from pbftnet.errors import ConfigError, Diverged, Refused, StorageError
from pbftnet_cli.main import main


@pytest.fixture
def run_failing(monkeypatch, capsys):
    """Runs `pbftnet demo` with a command that raises, and gives the exit code and output."""

    def run(error):
        def demo():
            raise error

        monkeypatch.setitem(sys.modules, "pbftnet_cli.learning.demo", SimpleNamespace(demo=demo))
        monkeypatch.setattr(sys, "argv", ["pbftnet", "demo"])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it.
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("kind", "code"), [(Refused, 1), (ConfigError, 2), (StorageError, 3), (Diverged, 4)]
)
def test_an_error_is_one_line_and_an_exit_code_even_inside_groups(run_failing, kind, code):
    error = kind("[red]no\x1b[2J\nway")
    nested = ExceptionGroup("outer", [ExceptionGroup("inner", [error]), OSError()])
    for raised in (error, nested):
        assert run_failing(raised) == (code, "", "pbftnet: [red]no\\x1b[2J\\nway\n")


def test_ctrl_c_exits_with_130(run_failing):
    assert run_failing(KeyboardInterrupt())[0] == 130
    assert run_failing(BaseExceptionGroup("group", [KeyboardInterrupt()]))[0] == 130


def test_a_missing_extra_prints_its_install_line(run_failing):
    code, _, stderr = run_failing(ModuleNotFoundError(name="eth_account"))
    assert code == 2
    assert stderr.endswith('pip install ".[learner]"\n')


def test_a_bug_keeps_its_traceback(run_failing):
    with pytest.raises(ZeroDivisionError):
        run_failing(ZeroDivisionError())


def test_help_lists_the_commands_without_importing_them():
    result = subprocess.run(
        [sys.executable, "-v", "-m", "pbftnet_cli", "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0
    assert "reputation" in result.stdout
    assert "import 'pbftnet_cli.main'" in result.stderr
    assert "import 'pbftnet.config'" not in result.stderr
