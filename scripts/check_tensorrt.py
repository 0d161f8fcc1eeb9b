"""Check all that the source asks of TensorRT against NVIDIA's real bindings. Needs no GPU.

For each release, the bindings are downloaded, made to import without their libraries, and turned
into type stubs. mypy then holds the source against those: names, arguments, enum members and
assignments. A use that mypy cannot see, because its object has no type, is a fault too.
"""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import lief
from mypy import build, nodes, types
from mypy.modulefinder import BuildSource
from mypy.options import Options
from mypy.server.subexpr import get_subexpressions

PLUGIN = Path(__file__).parents[1] / "plugin"
RELEASES = (  # the ends of what pyproject.toml allows
    "tensorrt-cu12-bindings==10.8.*",
    "tensorrt-cu12-bindings==10.*",
    "tensorrt-cu12-bindings==11.*",
    "tensorrt-rtx-cu12-bindings==1.4.*",
    "tensorrt-rtx-cu12-bindings==1.*",
)
# The ways in which a file can come by TensorRT's objects.
USES_TENSORRT = re.compile(
    r"(?<!\.)\btrt\b|\bload_library\b|^\s*(import|from) tensorrt|= \S+\.context\(|"
    r"polygraphy\.backend\.trt import (?!Profile\b)",
    re.M,
)

# Checked with the source, so that a check which has gone blind fails. Each statement is a fault.
CANARY = """\
from typing import Any
from polygraphy.backend.trt import CreateConfig
from servetune.backends.tensorrt.library import trt
def faults(context: trt.IExecutionContext, config: trt.IBuilderConfig, untyped: Any) -> None:
    context.execute_async_v9(0)
    context.execute_async_v3(stream=0)
    context.set_device_memory(0)
    context.set_input_shape("x", "y")
    config.set_flag(trt.BuilderFlag.TF33)
    config.optimisation_level = 1
    context.active_optimization_profile = 1
    untyped.execute_async_v3(0)
    CreateConfig()().set_flag(0)
    hasattr(trt.BuilderFlag, "TF33")
"""
WRITE_STUB = """\
import sys
from mypy.stubgenc import InspectionStubGenerator
from mypy.stubutil import SignatureGenerator

class PythonNames(SignatureGenerator):  # A class that is bound later goes by its name in C++.
    def get_function_sig(self, default, context):
        context.docstring = (context.docstring or "").replace("nvinfer1::", "")
    def get_property_type(self, default, context):
        return self.get_function_sig(default, context)

generator = InspectionStubGenerator(sys.argv[1], [])
generator.sig_generators.insert(0, PythonNames())
generator.generate_module()
print(generator.output())
"""


def stub_of(requirement: str, folder: Path) -> tuple[str, str]:
    """The release that pip chooses, and its stub."""
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "install", "-qq"]
    subprocess.run([*pip, "--no-deps", "--no-compile", "-t", folder, requirement], check=True)
    (extension,) = folder.glob("*_bindings/*.so")
    binary = lief.ELF.parse(extension)
    for library in binary.libraries:
        if library.startswith(("libnv", "libtensorrt")):
            binary.remove_library(library)
    for symbol in binary.imported_symbols:  # Nothing is called, so what is missing may stay null.
        symbol.binding = lief.ELF.Symbol.BINDING.WEAK
    binary.write(str(extension))

    release = re.sub(r"_cu\d+_bindings-", " ", next(folder.glob("*.dist-info")).stem)
    module = f"{extension.parent.name}.{extension.stem}"
    stub = subprocess.check_output(
        [sys.executable, "-c", WRITE_STUB, module], cwd=folder, text=True
    )
    return release, _mended(stub.replace(f"{module}.", ""))


def _mended(stub: str) -> str:
    """Say in Python what pybind11 says in its own way."""
    stub = re.sub(r"^bool: .*", "", stub, flags=re.M)  # It would hide the built-in type.
    stub = re.sub(r": buffer\b", ": typing_extensions.Buffer", stub)
    stub = re.sub(r" = \.\.\.(?=.*, \w+: [^=]*\) ->)", "", stub)  # a default before a required one
    stub = stub.replace("class Dims:", "class Dims(typing.Sequence[int]):")
    buffer = "    def __buffer__(self, flags: int, /) -> memoryview: ...\n"
    stub = stub.replace("class IHostMemory:\n", f"class IHostMemory:\n{buffer}")
    return f"# mypy: ignore-errors\nimport typing, typing_extensions\n{stub}"


def check(stub: str, rtx: bool, folder: Path) -> tuple[set[str], dict[str, bool]]:
    """The faults, and for each `hasattr` or `getattr` whether this release has the name."""
    shutil.copytree(PLUGIN / "servetune", folder / "servetune")
    (folder / "tensorrt.pyi").write_text(stub)
    (folder / "canary.py").write_text(CANARY)
    sources = []
    for path in sorted(folder.rglob("*.py")):
        if USES_TENSORRT.search(text := path.read_text()):
            # With a constant in its place, mypy passes over the other library's branches.
            path.write_text(re.sub(r"(?<!def )\bis_rtx\(\)", str(rtx), text))
            module = ".".join(path.relative_to(folder).with_suffix("").parts)
            sources.append(BuildSource(str(path), module))

    options = Options()
    options.mypy_path, options.follow_imports = [str(folder)], "silent"
    options.python_executable, options.ignore_missing_imports = None, True  # no other packages
    options.incremental, options.cache_dir = False, str(folder / "cache")
    options.export_types = options.preserve_asts = options.check_untyped_defs = True
    options.always_false = ["False"]  # or it would still look up the annotations in those branches
    options.show_absolute_path = True
    result = build.build(sources, options)

    faults = {line for line in result.errors if ": error: " in line}
    probes = {}
    for source in sources:
        tree = result.files[source.module]
        for line, fault in _untyped_uses(tree, result.types):
            faults.add(f"{source.path}:{line}: error: {fault}")
        for line, name, found in _probes(tree, result.types):
            probes[f"{source.path}:{line}: error: no release has {name}"] = found
    prefix = f"{folder}/"
    return (
        {fault.removeprefix(prefix) for fault in faults},
        {probe.removeprefix(prefix): found for probe, found in probes.items()},
    )


def _reachable(tree: nodes.MypyFile) -> set[nodes.Expression]:
    found = set(get_subexpressions(tree))
    skipped = [e.right for e in found if isinstance(e, nodes.OpExpr) and e.right_unreachable]
    return found.difference(*map(get_subexpressions, skipped))


def _untyped_uses(tree: nodes.MypyFile, type_of: dict) -> Iterator[tuple[int, str]]:
    """Members of what may be TensorRT's: all of type Any that no other package has made."""
    imports = (found for found in tree.imports if isinstance(found, nodes.ImportFrom))
    polygraphy = {
        alias or name for i in imports if i.id.startswith("polygraphy") for name, alias in i.names
    }
    for use in _reachable(tree):
        if not isinstance(use, nodes.MemberExpr) or use.name.startswith("__"):
            continue
        if (nodes.get_member_expr_fullname(use) or "").partition(".")[0] in polygraphy:
            continue
        owner = types.get_proper_type(type_of.get(use.expr))
        for kind in types.get_proper_types(getattr(owner, "items", None) or [owner]):
            if isinstance(kind, types.AnyType) and kind.type_of_any != types.TypeOfAny.from_error:
                maker = (kind.missing_import_name or "").rpartition(".")[2]
                if not maker or maker in polygraphy:
                    yield use.line, f"the object of .{use.name} has no type. Annotate it."
        member = types.get_proper_type(type_of.get(use))
        vague = isinstance(member, types.CallableType) and member.is_kw_arg
        if vague and _names_in(use.expr, type_of) is not None and not member.is_type_obj():
            yield use.line, f"the bindings give no signature of {use.name} to check against."


def _probes(tree: nodes.MypyFile, type_of: dict) -> Iterator[tuple[int, str, bool]]:
    for call in _reachable(tree):
        match call:
            case nodes.CallExpr(
                callee=nodes.NameExpr(name="hasattr" | "getattr" | "setattr"),
                args=[owner, name, *_],
            ) if (names := _names_in(owner, type_of)) is not None:
                text = name.value if isinstance(name, nodes.StrExpr) else "a computed name"
                yield call.line, text, text in names


def _names_in(owner: nodes.Expression, type_of: dict) -> set[str] | None:
    """The members of TensorRT's module, class or object. None for anything else."""
    node = getattr(owner, "node", None)
    if isinstance(node, nodes.MypyFile):
        return set(node.names) if node.fullname == "tensorrt" else None
    if isinstance(kind := types.get_proper_type(type_of.get(owner)), types.Instance):
        node = kind.type
    if isinstance(node, nodes.TypeInfo) and node.module_name == "tensorrt":
        return {name for base in node.mro for name in base.names}
    return None


def main() -> int:
    faults: dict[str, list[str]] = {}
    probes: dict[str, bool] = {}
    for requirement in RELEASES:
        with tempfile.TemporaryDirectory() as scratch:
            release, stub = stub_of(requirement, Path(scratch, "bindings"))
            found, asked = check(stub, "rtx" in requirement, Path(scratch, "source"))
        print(f"Checked against {release}.", flush=True)
        for fault in found:
            faults.setdefault(fault, []).append(release)
        probes |= {probe: there or probes.get(probe, False) for probe, there in asked.items()}
    faults |= {probe: ["all"] * len(RELEASES) for probe, there in probes.items() if not there}

    real = {fault: where for fault, where in faults.items() if not fault.startswith("canary.py:")}
    for number, line in list(enumerate(CANARY.splitlines(), 1))[4:]:
        seen = [r for f in faults if f.startswith(f"canary.py:{number}:") for r in faults[f]]
        if len(seen) < len(RELEASES):
            real[f"This check no longer finds the fault in {line.strip()}"] = []
    for fault, releases in sorted(real.items()):
        print(f"{fault} ({', '.join(dict.fromkeys(releases))})")
    return bool(real)


if __name__ == "__main__":
    sys.exit(main())
