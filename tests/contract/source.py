"""Works out what an expression refers to, from our source and vLLM's, and imports neither.

Every answer is a list of candidates, whichever branch made them. An empty list means unknown.
"""

import ast
import functools
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from tests.contract.files import FUNCTIONS, OURS, THEIRS, folder_of, parse, statements

NO_TRITON = "vllm.triton_utils.importing"  # empty stand-ins, which say nothing of `tl`
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.GeneratorExp)
LISTS = {"list", "set", "deque", "Sequence", "Iterable", "Iterator"}


class Instance(NamedTuple):
    cls: "Scope"


class Method(NamedTuple):
    """Its first parameter is bound."""

    function: "Scope"


class Items(NamedTuple):
    """A container of these. A dict is one of its values."""

    values: list
    keyed: bool = False


def items(values):
    return [item for each in values if isinstance(each, Items) for item in each.values]


def instances(values):
    return [Instance(each) for each in values if isinstance(each, Scope) and each.is_class]


class Sources:
    """`hints` are as in `hints.py`. `edits` has an (old, new) pair of texts by module."""

    def __init__(self, hints, edits):
        self.hints, self.edits, self.modules = hints, edits, {}
        paths = sorted(folder_of(OURS).rglob("*.py"))
        parts = (path.relative_to(folder_of(OURS)).with_suffix("").parts for path in paths)
        self.ours = [self.module(".".join((OURS, *p)).removesuffix(".__init__")) for p in parts]
        self.classes = [s for module in self.ours for s in module.descendants() if s.is_class]

    def module(self, name):
        package, *parts = name.split(".")
        if name not in self.modules and package in (OURS, THEIRS) and name != NO_TRITON:
            base = folder_of(package).joinpath(*parts)
            path = next(filter(Path.is_file, (base / "__init__.py", Path(f"{base}.py"))), None)
            tree = path and parse(path, *self.edits.get(name, ()))
            self.modules[name] = path and Scope(self, tree, name, path=path)
        return self.modules.get(name)

    def find(self, module, name):
        """None if it does not exist."""
        return (scope := self.module(module)) and scope.member(name)

    def hinted(self, module, text):
        named = self.hints.get(module.name.removeprefix(f"{OURS}."), {}).get(text, "")
        found = [self.find(*name.rsplit(".", 1)) for name in named.split()]
        assert all(found), f"vLLM has lost one of: {named}"
        return [value for each in found for value in each]


class Scope:
    """A module, class or function."""

    def __init__(self, sources, node, name, parent=None, path=None):
        self.sources, self.node, self.name, self.parent = sources, node, name, parent
        self.module, self.path = (parent.module, parent.path) if parent else (self, path)
        self.is_class, self.is_function = type(node) is ast.ClassDef, type(node) in FUNCTIONS
        self.is_ours = name.split(".")[0] == OURS
        marks = (getattr(mark, "func", mark) for mark in getattr(node, "decorator_list", ()))
        self.decorators = {ast.unparse(mark).split(".")[-1] for mark in marks}
        self.is_property = bool(self.decorators & {"property", "cached_property"})
        self.known, self.narrowed = {}, defaultdict(list)

    @functools.cached_property
    def children(self):
        nodes = (s for s in statements(self.node) if isinstance(s, (*FUNCTIONS, ast.ClassDef)))
        return {n: Scope(self.sources, n, f"{self.name}.{n.name}", self) for n in nodes}

    def descendants(self):
        return [self, *(each for child in self.children.values() for each in child.descendants())]

    @functools.cached_property
    def bindings(self):
        """For each name, and each `self.name`, the calls that give its candidates."""
        found, later = defaultdict(list), functools.partial

        def assign(target, value):
            if isinstance(target, ast.Tuple):
                values = getattr(value, "elts", ())
                for i, each in enumerate(target.elts):
                    assign(each, values[i] if len(values) == len(target.elts) else None)
            elif isinstance(target, ast.Name | ast.Attribute):
                found[ast.unparse(target)] += [later(self.evaluate, n) for n in (value, target)]

        nodes = statements(self.node)
        for node in ast.walk(self.node) if self.is_ours and self.is_function else nodes:
            match node:
                case ast.Assign(targets, value):
                    for target in targets:
                        assign(target, value)
                case ast.NamedExpr(target, value) | ast.AnnAssign(target, _, value):
                    assign(target, value)
                    found[ast.unparse(target)].append(later(self.declared, node))
                case ast.For(target, value) | ast.comprehension(target, value):
                    found[ast.unparse(target)].append(later(self.iterate, value))
                case ast.Call(ast.Name("isinstance"), [value, cls]):
                    self.narrowed[ast.unparse(value)].append(cls)
                case ast.Import(names):
                    for alias in names:
                        module = alias.name if alias.asname else alias.name.split(".")[0]
                        found[alias.asname or module].append(later(self.imported, module))
                case ast.ImportFrom(module, names, level):
                    package = self.module.name.split(".") + [""] * (self.path.stem == "__init__")
                    module = ".".join(filter(None, [*package[:-level], module]))
                    for alias in names:
                        found[alias.asname or alias.name].append(
                            later(self.imported, module, alias.name)
                        )
        for node, child in self.children.items():
            found[node.name].append(lambda child=child: [child])
        if self.is_function:
            arguments = self.node.args.args + self.node.args.kwonlyargs
            for argument in arguments:
                found[argument.arg].append(later(self.declared, argument))
            if self.parent.is_class and arguments and arguments[0].arg in ("self", "cls"):
                # A mixin's `self` is also each class that uses it.
                heirs = self.sources.classes if self.is_ours else ()
                classes = [self.parent, *(c for c in heirs if self.parent in c.lineage[1:])]
                own = classes if arguments[0].arg == "cls" else instances(classes)
                found[arguments[0].arg].append(lambda: own)
        return dict(found)

    def imported(self, module, name=None):
        if name is None:
            return list(filter(None, [self.sources.module(module)]))
        return self.sources.find(module, name) or []

    def bound(self, name):
        if name in self.bindings and name not in self.known:
            self.known[name] = []  # a circular definition sees what is known so far
            for call in self.bindings[name]:
                self.known[name] = self.known[name] + call()
        return self.known.get(name)

    @functools.cached_property
    def lineage(self):
        """This class and its bases, each ahead of its own."""
        heads = (
            base.value if isinstance(base, ast.Subscript) else base for base in self.node.bases
        )
        bases = [each.cls for head in heads for each in instances(self.parent.evaluate(head))]
        order = [self, *(cls for base in bases if base is not self for cls in base.lineage)]
        return [*dict.fromkeys(reversed(order))][::-1]

    def own(self, name):
        """What this class's body, or its methods through `self`, give this name."""
        found = [self.bound(name), *(m.bound(f"self.{name}") for m in self.children.values())]
        found = [each for each in found if each is not None]
        return [value for each in found for value in each] if found else None

    def member(self, name):
        """None if it has none."""
        if not self.is_class:
            child = self.path.stem == "__init__" and self.sources.module(f"{self.name}.{name}")
            return self.bound(name) or ([child] if child else self.bound(name))
        return inherited(self.lineage, name)

    def declared(self, node):
        return self.annotated(getattr(node, "annotation", None))

    def annotated(self, node):
        match node:
            case ast.Constant(str(text)):
                return self.annotated(ast.parse(text, mode="eval").body)
            case ast.BinOp(left, _, right):
                return self.annotated(left) + self.annotated(right)
            case ast.Subscript(ast.Name("dict" | "Mapping"), ast.Tuple([_, value])):
                return [Items(self.annotated(value), keyed=True)]
            case ast.Subscript(ast.Name(name), inner) if name in LISTS:
                return [Items(self.annotated(inner))]
            case ast.Subscript(ast.Name("type"), inner):
                return self.evaluate(inner)
            case ast.Subscript(ast.Name("SkipValidation" | "ClassVar"), inner):
                return self.annotated(inner)
        return instances(self.evaluate(node))

    def iterate(self, node):
        return items(each for each in self.evaluate(node) if not getattr(each, "keyed", False))

    def evaluate(self, node):
        hinted = []
        if self.is_ours and isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
            text = ast.unparse(node)
            classes = self.narrowed.get(text, ()) if self.bindings else ()
            hinted = self.sources.hinted(self.module, text)
            hinted += [value for cls in classes for value in self.evaluate(cls)]
        stored = isinstance(getattr(node, "ctx", None), ast.Store)
        return instances(hinted) + ([] if stored else self._evaluate(node))

    def _evaluate(self, node):
        match node:
            case ast.Name(name):
                scope = self
                while scope and (name not in scope.bindings or scope.is_class and scope != self):
                    scope = scope.parent
                return scope.bound(name) if scope else []
            case ast.Attribute(owner, name):
                return [v for each in self.evaluate(owner) for v in attribute(each, name) or ()]
            case ast.Call(ast.Name("super"), []):
                return [Super(self)]
            case ast.Call(ast.Attribute(owner, "get" | "values" as how)) if values := items(
                self.evaluate(owner)
            ):
                return values if how == "get" else [Items(values)]
            case ast.Call(function):
                return [value for each in self.evaluate(function) for value in result(each)]
            case ast.Subscript(owner, index):
                values = self.evaluate(owner)
                return values if isinstance(index, ast.Slice) else items(values)
            case ast.IfExp() | ast.BoolOp():
                options = getattr(node, "values", None) or [node.body, node.orelse]
                return [value for option in options for value in self.evaluate(option)]
            case ast.Tuple(parts):
                return [Items([value for part in parts for value in self.evaluate(part)])]
            case ast.NamedExpr(_, value):
                return self.evaluate(value)
        return [Items(self.evaluate(node.elt))] if isinstance(node, COMPREHENSIONS) else []


class Super(NamedTuple):
    method: Scope


def lineages(value):
    """The lists of classes in which a member of this value is looked for."""
    if isinstance(value, Super):
        cls = value.method.parent
        heirs = [each.lineage for each in cls.sources.classes if cls in each.lineage]
        return [lineage[lineage.index(cls) + 1 :] for lineage in heirs]
    cls = value.cls if isinstance(value, Instance) else value
    return [cls.lineage] if isinstance(cls, Scope) and cls.is_class else []


def inherited(lineage, name):
    found = [each for cls in lineage if (each := cls.own(name)) is not None]
    return next(filter(None, found), []) if found else None


def attribute(owner, name):
    """None if it has none."""
    if isinstance(owner, Scope) and owner.parent is None:
        return owner.member(name)
    found = [each for lineage in lineages(owner) if (each := inherited(lineage, name)) is not None]
    values = []
    for value in (value for each in found for value in each):
        if not (isinstance(value, Scope) and value.is_function and value.parent.is_class):
            values.append(value)
        elif value.is_property:
            values += result(value)
        else:
            binds = "classmethod" in value.decorators or not isinstance(owner, Scope)
            values.append(
                Method(value) if binds and "staticmethod" not in value.decorators else value
            )
    return values if found else None


def result(callee):
    callee = callee.function if isinstance(callee, Method) else callee
    if isinstance(callee, Scope) and callee.is_function:
        return callee.module.annotated(callee.node.returns)
    return instances([callee])
