"""Compile the contracts. Users get the artefacts, so only development needs vyper."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
# Tasks are created from a blueprint (ERC-5202), so that is the code to deploy.
CODE_FORMATS = {"Meta": "bytecode", "Task": "blueprint_bytecode"}


def compile_contract(source: Path, code_format: str = "bytecode") -> dict[str, Any]:
    command = [sys.executable, "-m", "vyper", "-f", f"abi,{code_format}", source.name]
    output = subprocess.run(command, cwd=source.parent, stdout=subprocess.PIPE, check=True).stdout
    abi, code = output.decode().splitlines()
    return {"abi": json.loads(abi), "code": code}


if __name__ == "__main__":
    for name, code_format in CODE_FORMATS.items():
        artefact = compile_contract(FOLDER / f"{name}.vy", code_format)
        (FOLDER / f"{name}.json").write_text(json.dumps(artefact, separators=(",", ":")) + "\n")
