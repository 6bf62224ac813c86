"""The engine that is installed beside moetune, found without importing it."""

import ast
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache
from importlib import util
from pathlib import Path

from moetune.errors import InputError
from moetune.spec.bulk import collector_paused
from moetune.spec.versions import installed_version, release
from moetune.targets.native.source_hash import source_revision


@dataclass(frozen=True, slots=True)
class Package:
    """An engine's Python package. Paths are relative to its top folder."""

    name: str
    title: str
    oldest: str  # the release that moetune was written against; later ones are tried
    kernel_file: str
    tables_folder: str

    def require(self) -> str:
        """The installed version; InputError if there is none, or it is too old."""
        version = installed_version(self.name)
        if version is None:
            raise InputError(
                f"{self.title} is not installed: to tune its kernel, install moetune in the "
                f"environment that serves with {self.title} {self.oldest} or newer"
            )
        # A build from a checkout without tags calls itself 0.0.0.dev or 0.1.dev, whatever its age.
        untagged = release(version)[:2] <= (0, 1) and "dev" in version
        if release(version) < release(self.oldest) and not untagged:
            raise InputError(
                f"{self.title} {version} is not supported: tuning needs {self.oldest} or newer"
            )
        return version

    @contextmanager
    def importing(self) -> Iterator[None]:
        """Around imports of the engine: whatever goes wrong in them becomes one InputError."""
        version = self.require()
        try:
            # An engine's logger keeps the stdout that it finds at import, and ours is for the
            # report alone. Collecting garbage would only slow the load of thousands of modules.
            with collector_paused(), redirect_stdout(sys.stderr):
                yield
        except Exception as error:
            raise InputError(
                f"the MoE kernel of {self.title} {version} cannot be loaded "
                f"({type(error).__name__}: {error}). Check that {self.title} itself runs here; "
                f"moetune supports {self.oldest}, and later releases that keep its interface"
            ) from error

    def find(self, relative: str) -> Path | None:
        """A file or folder of the package, or None if that is not installed."""
        spec = util.find_spec(self.name)
        roots = spec.submodule_search_locations if spec else None
        return next(filter(Path.exists, (Path(root, relative) for root in roots or ())), None)


@cache
def kernel_revision(package: Package, kernel: str = "fused_moe_kernel") -> str | None:
    """The revision of the installed engine's fused-MoE kernel, or None if there is none."""
    path = package.find(package.kernel_file)
    if path is None:
        return None
    # The file holds other kernels too, whose changes must not make a result stale.
    body = ast.parse(path.read_bytes()).body
    found = [n for n in body if isinstance(n, ast.FunctionDef) and n.name == kernel]
    return source_revision(map(ast.unparse, found or body))
