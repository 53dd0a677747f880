"""Build hook that precompiles the Numba kernels, so that the first run does not have to.

The cache is valid only for the same Python, Numba and CPU. Elsewhere, Numba compiles on first use.
"""

import compileall
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        source, self._temporary_directory = Path(self.root, "src"), tempfile.TemporaryDirectory()
        if version == "editable":
            compileall.compile_dir(source, quiet=1)
        else:
            ignore = shutil.ignore_patterns("__pycache__", "nano")
            source = shutil.copytree(source, Path(self._temporary_directory.name, "src"), ignore=ignore)
        # A failure only slows the first run, so it must not abort the installation.
        subprocess.run([sys.executable, "-m", "ugg4d.precompile"], cwd=source, check=False)
        if version != "editable":
            for file in source.rglob("*.nb[ci]"):
                build_data["force_include"][str(file)] = file.relative_to(source).as_posix()

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._temporary_directory.cleanup()
