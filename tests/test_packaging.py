"""The imports of the source, pyproject.toml, requirements.txt and BUILD agree."""

import ast
import functools
import importlib.metadata
import pathlib
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = pathlib.Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CORE = [Requirement(line) for line in PROJECT["dependencies"]]
EXTRAS = {
    extra: [Requirement(line) for line in lines]
    for extra, lines in PROJECT["optional-dependencies"].items()
}
PINS = [
    Requirement(line)
    for line in (ROOT / "requirements.txt").read_text().splitlines()
    if not line.startswith("#")
]


def names(requirements):
    return {canonicalize_name(each.name) for each in requirements}


def applies(requirement, **environment):
    return requirement.marker is None or requirement.marker.evaluate(environment)


def installed_by(requirements, *, follow_extras=True):
    """Returns the names of all that these bring in, by the installed packages' metadata."""
    seen, waiting = set(), list(requirements)
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        for extra in {"", *(requirement.extras if follow_extras else ())}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                needs = map(Requirement, importlib.metadata.requires(name) or ())
                waiting += [each for each in needs if applies(each, extra=extra)]
    return {name for name, _ in seen}


def bazel_list(variable):
    for node in ast.parse((ROOT / "BUILD").read_text()).body:
        if isinstance(node, ast.Assign) and node.targets[0].id == variable:
            labels = ast.literal_eval(node.value)
            return {canonicalize_name(label.removeprefix("@pypi//")) for label in labels}
    raise AssertionError(f"BUILD has no {variable}")


def imports_in(file):
    """Yields each module that a file imports, by statement or by name."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, level=0):
                yield module
            case ast.Call(func=function, args=[ast.Constant(value=str(module)), *_]):
                if ast.unparse(function).endswith(("import_module", "import_extra")):
                    yield module


@functools.cache
def third_party_imports():
    """Maps each third-party module of the source to the installed packages that provide it."""
    files = [ROOT / "main.py", *ROOT.glob("configs/*.py"), *ROOT.glob("input_pipeline/**/*.py")]
    modules = {module.partition(".")[0] for file in files for module in imports_in(file)}
    providers = importlib.metadata.packages_distributions()
    return {
        module: set(map(canonicalize_name, providers.get(module, ())))
        for module in modules - sys.stdlib_module_names - {"input_pipeline"}
    }


def test_every_import_is_a_dependency_or_an_extra_for_users():
    for_users = [names(lines) for extra, lines in EXTRAS.items() if extra not in ("dev", "peers")]
    declared = names(CORE).union(*for_users)
    imports = third_party_imports()
    assert imports["PIL"] == {"pillow"}
    assert not [module for module, providers in imports.items() if not providers & declared]


def test_every_dependency_is_imported():
    assert not names(CORE).difference(*third_party_imports().values())


def test_bazel_has_the_dependencies_of_pyproject():
    assert bazel_list("CORE") == names(CORE)


def test_bazel_has_what_dependencies_need_through_extras():
    reached = installed_by(CORE, follow_extras=False) | bazel_list("THROUGH_EXTRAS")
    assert reached == installed_by(CORE)


def test_the_core_brings_in_neither_torch_nor_tensorflow():
    core = installed_by(CORE)
    assert "jaxlib" in core
    assert not core & {"torch", "tensorflow", "tensorflow-cpu"}


def test_each_pin_is_one_exact_version_that_pip_accepts_as_a_constraint():
    for pin in PINS:
        assert [each.operator for each in pin.specifier] == ["=="], pin
        assert not pin.extras, pin


def test_pins_cover_and_satisfy_all_that_make_installs():
    wanted = [*CORE, *EXTRAS["dev"], *EXTRAS["peers"]]
    for itself in [each for each in wanted if each.name == PROJECT["name"]]:
        wanted.remove(itself)
        wanted += [each for extra in itself.extras for each in EXTRAS[extra]]
    pinned = {pin.name: next(iter(pin.specifier)).version for pin in PINS if applies(pin)}
    for requirement in wanted:
        version = pinned.get(canonicalize_name(requirement.name))
        assert version, f"{requirement} has no pin. Run: make requirements"
        assert version in requirement.specifier, f"{requirement} is pinned to {version}"
    assert installed_by(CORE) <= pinned.keys()


def test_the_chosen_stack_is_pinned():
    stack = "absl-py array-record grain jax mosaicml-streaming numpy pillow tensorflow-datasets"
    assert set(stack.split()) <= names(PINS)


@pytest.mark.parametrize(("platform", "has_cuda"), [("linux", True), ("darwin", False)])
def test_cuda_wheels_are_pinned_for_linux_only(platform, has_cuda):
    pinned = names(pin for pin in PINS if applies(pin, sys_platform=platform))
    assert any(name.startswith(("nvidia-", "cuda-", "triton")) for name in pinned) == has_cuda
