"""Loading the user's own functions and classes, and noticing when they change."""

import ast
import contextlib
import copyreg
import dis
import functools
import importlib
import importlib.util
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dagster_pipeline.errors import RecipeError, suggest
from dagster_pipeline.hashing import digest_bytes, digest_file, digest_json
from dagster_pipeline.locations import locate

_LIBRARIES = (Path(__file__).resolve().parent, Path(sysconfig.get_path("stdlib")).resolve())
_CLASS_BOOKKEEPING = {"__module__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl"}

_loaded: dict[Path, tuple[str, types.ModuleType]] = {}
_imported: set[str] = set()  # the user's modules that loading brought in


def split_reference(reference: str) -> tuple[str, str]:
    """The file or module, and the name in it."""
    place, _, name = reference.rpartition(":")
    is_module = all(part.isidentifier() for part in place.split("."))
    if not (place.endswith(".py") or is_module) or not all(part.isidentifier() for part in name.split(".")):
        raise RecipeError(f"'{reference}' does not name Python code. Write file.py:name or module:name.")
    return place, name


def load_object(reference: Any, base: str) -> Any:
    """What `file.py:name` or `module:name` names; anything but a string is returned as it is.

    Files, and modules before any installed ones, are looked for in the folder `base`. A file can import the modules
    beside it. Code that was edited since this process loaded it is loaded again.
    """
    if not isinstance(reference, str):
        return reference
    place, name = split_reference(reference)
    file, roots = _find(place, base)
    version = digest_json(_sources(file, roots))
    if file not in _loaded or _loaded[file][0] != version:
        try:
            _loaded[file] = version, _run(place, file, roots)
        except Exception as error:
            raise RecipeError(f"Cannot load {place}: {type(error).__name__}: {error}") from error
    module = _loaded[file][1]
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        public = [key for key in vars(module) if not key.startswith("_")]
        raise RecipeError(f"{place} has no '{name}'. {suggest(name, public)}") from None


def code_fingerprint(reference: Any, base: str) -> str:
    """A hash that changes with the code and values behind `reference`, and runs none of it.

    It follows imports of the user's own modules, but not installed packages, nor files that the code opens.
    """
    if not isinstance(reference, str):
        return digest_json(_Describer().describe(reference))
    place, name = split_reference(reference)
    return digest_json([name, _sources(*_find(place, base))])


def _find(place: str, base: str) -> tuple[Path, list[Path]]:
    """The source file, and the folders that its imports start from."""
    folder = Path(base).resolve()
    if place.endswith(".py"):
        file = Path(locate(place, base)).resolve()
        if not file.is_file():
            raise RecipeError(f"There is no Python file {file}.")
        return file, [file.parent, folder]
    files = _module_files(place, [folder])
    if len(files) <= place.count(".") or not files[-1].is_file():
        raise RecipeError(f"There is no Python module '{place}' in {folder} or among the installed packages.")
    return files[-1], [folder]


def _run(place: str, file: Path, roots: list[Path]) -> types.ModuleType:
    for name in _imported:  # they may have been edited, or share a name with another folder's
        sys.modules.pop(name, None)
    _imported.clear()
    folders = list(dict.fromkeys(map(str, roots)))
    sys.path[:] = folders + [entry for entry in sys.path if entry not in folders]
    importlib.invalidate_caches()
    own = _own_files(file, roots)
    for path in own:  # Python trusts bytecode whose source has the same size and second
        with contextlib.suppress(OSError):
            Path(importlib.util.cache_from_source(str(path))).unlink()
    for path in own:
        for name in _module_names(path, roots):
            if _is_replaceable(name, path):
                _imported.add(name)
                package, _, child = name.rpartition(".")
                with contextlib.suppress(KeyError, AttributeError):
                    delattr(sys.modules[package], child)
    if not place.endswith(".py"):
        return importlib.import_module(place)
    module = types.ModuleType(f"_tokenloom_user_{digest_bytes(bytes(file))}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


def _module_names(file: Path, roots: list[Path]) -> Iterator[str]:
    for root in (*roots, *map(Path, sys.path)):
        if file.is_relative_to(root):
            yield ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def _is_replaceable(name: str, file: Path) -> bool:
    """Forget the module if it was loaded from `file`, so that the import reads it afresh."""
    loaded = getattr(sys.modules.get(name), "__file__", None)
    if loaded and Path(loaded).resolve() == file:
        del sys.modules[name]
    return name not in sys.modules


def is_library(path: str | Path) -> bool:
    """Whether a source file belongs to Python, an installed package or Tokenloom, and not to the user."""
    file = Path(path).resolve()
    return bool({"site-packages", "dist-packages"} & set(file.parts)) or any(map(file.is_relative_to, _LIBRARIES))


def _module_files(name: str, roots: list[Path], installed: bool = True) -> list[Path]:
    """The files that importing `name` would run, outermost package first. Nothing is imported."""
    top = name.partition(".")[0]
    own = [root for root in roots if (root / f"{top}.py").is_file() or (root / top / "__init__.py").is_file()]
    own = own or [root for root in roots if (root / top).is_dir()]
    path = (own or roots)[0]
    if installed and not (path / f"{top}.py").is_file() and not (path / top / "__init__.py").is_file():
        with contextlib.suppress(ValueError, ImportError):
            spec = importlib.util.find_spec(top)
            if spec and spec.submodule_search_locations and (spec.has_location or not own):
                path = Path(next(iter(spec.submodule_search_locations))).resolve().parent
            elif spec and spec.has_location:
                return [Path(str(spec.origin)).resolve()]
    files: list[Path] = []
    for part in name.split("."):
        path /= part
        if path.with_suffix(".py").is_file() and not (path / "__init__.py").is_file():
            return [*files, path.with_suffix(".py")]
        if not path.is_dir():
            break
        files.append(path / "__init__.py")
    return files


def _own_files(file: Path, roots: list[Path]) -> list[Path]:
    """`file` and the user's files that it imports at any depth, in an order that only their content decides."""
    files = [] if is_library(file) and file.parent not in roots else [file]
    for path in files:
        for found in _imports(path, roots):
            if found not in files and found.is_file() and (found.parent in roots or not is_library(found)):
                files.append(found)
    return files


def _imports(file: Path, roots: list[Path]) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return  # loading reports it
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name, roots)
        elif isinstance(node, ast.ImportFrom):
            start = [file.parents[min(node.level, len(file.parents)) - 1]] if node.level else roots
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if node.module else alias.name
                yield from _module_files(name, start, installed=not node.level)
            if node.level:
                yield start[0] / "__init__.py"


def _sources(file: Path, roots: list[Path]) -> list[str]:
    return [digest_file(path) for path in _own_files(file, roots) or [file]]


def _is_users(module_name: str | None) -> bool:
    if module_name == "__main__":
        return True
    if (module_name or "").partition(".")[0] in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    return file is None or not is_library(file)


class _Describer:
    """Turns a live object into plain data that is the same in every process."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, Any]] = {}  # holds the object too, so that its id is not reused

    def describe(self, value: Any) -> Any:
        kind = type(value)
        if value is None or value is ... or kind in (bool, int, float, complex, str):
            return ascii(value)
        if kind in (bytes, bytearray):
            return digest_bytes(value)
        if kind is tuple:
            return [self.describe(item) for item in value]
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return [kind.__name__, self._content(value)]

    def _content(self, value: Any) -> Any:
        if type(value) in (list, dict, types.MappingProxyType):
            return self.describe(tuple(value if isinstance(value, list) else value.items()))
        if isinstance(value, set | frozenset):
            return sorted(digest_json(self._branch().describe(item)) for item in value)
        if isinstance(value, types.ModuleType):
            return _module_sources(value.__name__)
        if isinstance(value, types.CodeType):
            return self.describe((value.co_code, value.co_consts, value.co_names, value.co_varnames))
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            if not _is_users(value.__module__):
                return [value.__module__, value.__qualname__]
            members = tuple(item for item in vars(value).items() if item[0] not in _CLASS_BOOKKEEPING)
            return self.describe((value.__name__, value.__bases__, members))
        if isinstance(value, types.MethodType):
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, property | functools.cached_property):
            return self.describe(value.fget if isinstance(value, property) else value.func)
        if callable(value) or isinstance(value, classmethod):
            with contextlib.suppress(AttributeError):
                return self.describe((type(value), value.__wrapped__))
        return self.describe((type(value), _state(value)))

    def _branch(self) -> "_Describer":
        branch = _Describer()
        branch._seen = dict(self._seen)
        return branch

    def _function(self, function: types.FunctionType) -> Any:
        cells = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                cells.append(cell.cell_contents)
        if not _is_users(function.__globals__.get("__name__")):
            return [function.__module__, function.__qualname__, self.describe(tuple(cells))]
        steps = list(_instructions(function.__code__))
        names = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        used = tuple(function.__globals__.get(name) for name in dict.fromkeys(names) if not name.startswith("__"))
        imports = [_module_sources(step.argval) for step in steps if step.opname == "IMPORT_NAME" and step.argval]
        values = (function.__code__, function.__defaults__, function.__kwdefaults__, tuple(cells), used)
        return [imports, self.describe(values)]


def _module_sources(name: str) -> list[str]:
    files = [file for file in _module_files(name, [Path.cwd()]) if file.is_file() and not is_library(file)]
    return [name, *(digest for file in files for digest in _sources(file, [Path.cwd()]))]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _state(value: Any) -> Any:
    """What a copy of `value` would be made from; for locks, files and the like, only their attributes."""
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        state = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        return getattr(value, "__dict__", None)
    return state if isinstance(state, str) else tuple(tuple(p) if isinstance(p, Iterator) else p for p in state)
