"""Digests of what code computes: the parsed definitions that a name leads to, without what only people read."""

import ast
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
# These word messages or move files, and compute nothing.
SILENT_MODULES = {"ensemblab.errors", "ensemblab.files", "ensemblab.training.gpus"}
SILENT_CALLS = {"print", "warn"}
SILENT_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx", "msg"}
# What a method declares reaches its numbers through the spec, if at all. So do the values of settings.
DECLARATIONS = {"id", "label", "baselines", "capturable", "starts_from", "recipe_defaults", "search", "can_teach"}
DECLARATIONS |= {"rate_settings", "tuned"}
SPECS = {"Settings", "Job", "Recipe", "Network", "Teacher"}
JOB_NAMES = {"name", "stage", "is_ine", "value", "with_seed", "_from_format_1"}
METHOD = ("ensemblab.training.method", "Method")

Name = tuple[str, str]  # a module, and a name at its top level


class Module:
    def __init__(self, name: str, path: Path) -> None:
        self.name, self.package = name, name if path.name == "__init__.py" else name.rpartition(".")[0]
        self.tree = ast.parse(path.read_bytes(), path)
        self.definitions: dict[str, list[ast.stmt]] = {}
        self.effects: list[ast.stmt] = []  # whatever else runs on import
        for node in self.tree.body:
            if defined := _defined(node):
                self.definitions.setdefault(defined, []).append(node)
            elif not isinstance(node, (ast.Import, ast.ImportFrom)) and not _is_silent(node):
                self.effects.append(node)

    @cached_property
    def imported(self) -> list[tuple[str, str]]:
        """Each imported name, and the dotted name that it stands for. One name may be imported in several places."""
        found: list[tuple[str, str]] = []
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                found += [(alias.asname or alias.name, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = self.package.split(".")[: 1 - node.level or None] if node.level else []
                source = ".".join(filter(None, [*base, node.module]))
                for alias in node.names:
                    name = f"{source}.*" if alias.name == "*" else alias.asname or alias.name
                    found.append((name, f"{source}.{alias.name}".lstrip(".")))
        return found

    @cached_property
    def imports(self) -> dict[str, str]:
        return dict(self.imported)


class SourceTree:
    """The modules under `folders`, which are searched as sys.path is. Each is parsed once, when first needed."""

    def __init__(self, *folders: Path) -> None:
        self.folders = folders
        self._modules: dict[str, Module | None] = {}

    def module(self, name: str) -> Module | None:
        if name not in self._modules:
            top, *rest = name.split(".")
            bases = [PACKAGE] if top == "ensemblab" else [folder / top for folder in self.folders]
            stems = [base.joinpath(*rest) for base in bases]
            paths = [path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py"))]
            self._modules[name] = next((Module(name, path) for path in paths if path.is_file()), None)
        return self._modules[name]

    def locate(self, dotted: str) -> Name | None:
        """Where a dotted name is defined, through any re-exports. None for a library's."""
        parts = dotted.split(".")
        for cut in range(len(parts) - 1, 0, -1):
            if module := self.module(".".join(parts[:cut])):
                if parts[cut] in module.definitions:
                    return module.name, parts[cut]
                again = module.imports.get(parts[cut])
                return self.locate(again) if again and again != dotted else None
        return None

    def digest(self, roots: Iterable[str], entries: Mapping[str, str | None] = {}) -> str:
        """Of the dotted names in `roots`, and all of ensemblab that they use.

        `entries` names tables of which one entry counts, and with None, names that do not count at all.
        """
        texts: set[str] = set()
        waiting = [(name, frozenset[str]()) for name in map(self.locate, roots) if name]
        seen = set(waiting)
        while waiting:
            (home, name), overridden = waiting.pop()
            module = self.module(home)
            if not module or home in SILENT_MODULES or entries.get(name, "") is None:
                continue
            for node in (*module.definitions[name], *module.effects):
                kept = _entry(node, entries[name]) if name in entries else _without(node, overridden)
                text, used = _dump(kept)
                texts.add(text)
                bases = {ast.unparse(base) for base in getattr(kept, "bases", ())}
                for dotted in (dotted for dotted in used if not dotted.endswith(".Settings")):
                    target = self._resolve(module, dotted)
                    step = (target, _overriding(node, overridden) if dotted in bases else frozenset[str]())
                    if target is None and (library := module.imports.get(first := dotted.partition(".")[0])):
                        texts.add(f"{first} = {library}")
                    elif target and step not in seen:
                        seen.add((target, step[1]))
                        waiting.append((target, step[1]))
        return _short(texts)

    def own_digest(self, home: str, name: str) -> tuple[str, set[Name]]:
        """Of a user's class, with the parts of ensemblab that it uses.

        Such code may find things in ways that no parser sees, so all of every file that it imports counts, apart
        from plain classes of its own file that nothing else there names.
        """
        texts: set[str] = set()
        parts: set[Name] = set()
        for module in filter(None, map(self.module, self.reach(home))):
            nodes = _needed(module, name) if module.name == home else module.tree.body
            code = [node for node in nodes if not isinstance(node, (ast.Import, ast.ImportFrom))]
            text, used = _dump(code, self._roles(module).get)
            texts |= {text, *(f"{key} = {value}" for key, value in module.imported if _uses(used, key))}
            targets = filter(None, (self._resolve(module, dotted) for dotted in used))
            parts |= {target for target in targets if target[0].partition(".")[0] == "ensemblab"}
        return _short(texts), {part for part in parts if part[0] not in SILENT_MODULES}

    def reach(self, home: str) -> set[str]:
        """The names of the modules that importing a user's one may run, ensemblab's apart."""
        found, waiting = set[str](), [home]
        while waiting:
            if (pieces := waiting.pop().split("."))[0] != "ensemblab":
                new = {".".join(pieces[:cut]) for cut in range(1, len(pieces) + 1)} - found
                found |= new
                waiting += [dotted for module in filter(None, map(self.module, new)) for _, dotted in module.imported]
        return found

    def _roles(self, module: Module) -> dict[ast.ClassDef, str]:
        """A user's methods, and their settings. In any other class of theirs, all counts, whatever it is called."""
        methods = [node for node in _classes(module.tree) if self._is_method((module.name, node.name))]
        settings = [inner for node in methods for inner in _classes(node) if inner.name == "Settings"]
        return dict.fromkeys(methods, "Method") | dict.fromkeys(settings, "Settings")

    def _is_method(self, name: Name) -> bool:
        if name == METHOD or not (module := self.module(name[0])):
            return name == METHOD
        bases = [base for node in module.definitions.get(name[1], ()) for base in getattr(node, "bases", ())]
        found = filter(None, (self._resolve(module, ast.unparse(base)) for base in bases))
        return any(self._is_method(base) for base in found if base != name)

    def _resolve(self, module: Module, dotted: str) -> Name | None:
        if (first := dotted.partition(".")[0]) in module.definitions:
            return module.name, first
        imported = [value + dotted[len(key) :] for key, value in module.imported if _uses([dotted], key)]
        imported += [value.removesuffix("*") + dotted for _, value in module.imported if value.endswith(".*")]
        return next(filter(None, map(self.locate, imported)), None)


def _uses(names: Iterable[str], imported: str) -> bool:
    return any(f"{name}.".startswith(f"{imported}.") for name in names)


def _short(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(texts)).encode()).hexdigest()[:16]


def _defined(node: ast.AST) -> str | None:
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return node.name
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return targets[0].id if len(targets) == 1 and isinstance(targets[0], ast.Name) else None


def _classes(holder: ast.Module | ast.ClassDef) -> list[ast.ClassDef]:
    return [node for node in holder.body if isinstance(node, ast.ClassDef)]


def _needed(module: Module, name: str) -> list[ast.stmt]:
    body = module.tree.body
    spare = {node.name: node for node in _classes(module.tree) if not node.decorator_list}
    used = {name}
    while True:
        spare = {key: node for key, node in spare.items() if not _uses(used, key)}
        nodes = [node for node in body if node not in spare.values()]
        if not any(_uses(used := _dump(nodes)[1], key) for key in spare):
            return nodes


def _entry(node: ast.stmt, key: str | None) -> object:
    table = getattr(node, "value", None)
    if not isinstance(table, ast.Dict):
        return node
    return [value for name, value in zip(table.keys, table.values, strict=True) if getattr(name, "value", "") == key]


def _overriding(node: ast.stmt, overridden: frozenset[str]) -> frozenset[str]:
    """The methods of a class's bases that it replaces, and never calls."""
    own = {member.name for member in getattr(node, "body", ()) if isinstance(member, ast.FunctionDef)}
    reached = (inner for inner in ast.walk(node) if isinstance(inner, ast.Attribute))
    return (overridden | own) - {inner.attr for inner in reached if getattr(inner.value, "id", "") != "self"}


def _without(node: ast.stmt, members: frozenset[str]) -> ast.stmt:
    if not isinstance(node, ast.ClassDef) or not members:
        return node
    return ast.ClassDef(**{**vars(node), "body": [member for member in node.body if _defined(member) not in members]})


def _is_silent(node: object, owner: str = "") -> bool:
    """`owner` is the class that `node` is a member of."""
    if isinstance(node, ast.Expr):
        call = getattr(getattr(node.value, "func", None), "id", None)
        return isinstance(node.value, ast.Constant) or call in SILENT_CALLS
    if isinstance(node, ast.FunctionDef) and owner:
        for_the_plan = node.name in ("check", "inert") and bool(node.decorator_list)
        return for_the_plan or (owner == "Job" and node.name in JOB_NAMES)
    if isinstance(node, ast.AnnAssign) and owner in SPECS:  # a field, unless it is private or the class's own
        return not ast.unparse(node.target).startswith("_") and "ClassVar" not in ast.unparse(node.annotation)
    if isinstance(node, (ast.Assign, ast.AnnAssign)) and owner:
        return _defined(node) in DECLARATIONS
    return isinstance(node, ast.Pass)


def _is_message(node: ast.AST) -> bool:
    return _dotted(node.func) in ("UserError", "Diverged") if isinstance(node, ast.Call) else type(node) is ast.Raise


def _dump(tree: object, role: Callable[[ast.ClassDef], str | None] = lambda node: node.name) -> tuple[str, set[str]]:
    """The code as text, and the dotted names in it. Unlike `ast.dump`'s, the text is the same in any Python.

    `role` says which of ensemblab's classes a class is read as, if any.
    """
    used: set[str] = set()

    def words(node: object, owner: str = "") -> Iterator[str]:
        if isinstance(node, list):
            yield from ("[", *(word for item in node if not _is_silent(item, owner) for word in words(item)), "]")
        elif isinstance(node, (ast.Name, ast.Attribute)) and (dotted := _dotted(node)):
            used.add(dotted)
            yield dotted
        elif isinstance(node, ast.AST):
            yield type(node).__name__
            for field, value in ast.iter_fields(node) if not _is_message(node) else ():
                if field not in SILENT_FIELDS and value not in (None, []):
                    yield field
                    yield from words(value, (role(node) or "") if isinstance(node, ast.ClassDef) else "")
        else:
            yield ascii(node)

    return " ".join(words(tree)), used


def _dotted(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None
