"""A taint analysis of a program's source: can an opened value decide what the parties do next?

A dry run takes one path, so it cannot answer that. This interprets all paths abstractly. A value is
a set of marks, of the functions that it may be, and of the nodes that made the objects it may be.
A line *steers* if an opened value there meets a secret, or decides whether code runs that uses one.

Where it cannot tell two values apart it joins them, so it errs towards steering. Attributes of one
name are joined over all objects. It does not see through files, `eval` or compiled code.
"""

import ast
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

Value = frozenset[Hashable]
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

SECRET = "secret"  # the party, a tensor, a model, or anything else of mpcnet's
OPENED = "opened"  # as `reveal` gave it: its shape, and whether it is None, are known beforehand
DERIVED = "derived"  # computed from an opened value, or chosen by one
REVEAL = "reveal"  # the method

NOTHING: Value = frozenset()
_MARKS = frozenset({SECRET, OPENED, DERIVED})
_HISTORY = "loss", "stopped", "epochs", "steps"  # what `fit` opens with `reveal_loss`
_LAYOUT = {"shape", "ndim", "dim", "size", "numel", "dtype", "len"}
_PUBLIC = {*_LAYOUT, *_HISTORY, "id", "inputs", "phases", "revealed"}
# These write or collect their arguments, so a secret among them is not computed on.
_STORES = re.compile(
    r"print|save.*|dumps?|write.*|to_.+|format|debug|info|warning|append|extend|update|setdefault"
    r"|items|keys|values|get|dict|list|tuple|zip|enumerate|partial"
)


class Place(NamedTuple):
    file: str
    line: int


class Module(NamedTuple):
    file: str
    package: str
    tree: ast.Module


@dataclass(eq=False)
class _Scope:
    """`ever` has all that each name was bound to, and `foreign` what inner functions bound."""

    module: Module
    outer: "_Scope | None" = None
    ever: dict[Hashable, Value] = field(default_factory=dict)
    foreign: dict[Hashable, Value] = field(default_factory=dict)


@dataclass
class _Frame:
    """One call. Each `Place` is that of an opened value which decides whether this code runs."""

    scope: _Scope
    names: dict[str, Value]
    branch: Place | None = None
    broke: Place | None = None
    returned: Place | None = None
    result: Value = NOTHING
    outer_names: set[str] = field(default_factory=set)
    jumps: list[dict[str, Value]] = field(default_factory=list)  # at `break` and `continue`

    @property
    def decided(self) -> Place | None:
        return self.branch or self.broke or self.returned


def steering(
    module: Module, function: str, find: Callable[[str, str], Module | None]
) -> list[Place]:
    """The lines that steer, when `function` is called with the party.

    `find` gives the source of an imported module, from its name and the importer's package.
    """
    analysis = _Analysis(find)
    while analysis.changed:
        analysis.begin()
        entry = analysis.load(module).ever.get(function, NOTHING)
        analysis.frame = _Frame(analysis.scopes[module.tree], {})
        analysis.invoke(entry, [frozenset({SECRET})], {})
    return sorted(analysis.found)


def _union(values: Iterable[Value]) -> Value:
    return NOTHING.union(*values)


def _joined(states: Sequence[dict[str, Value]]) -> dict[str, Value]:
    names = {name for state in states for name in state}
    return {name: _union(state.get(name, NOTHING) for state in states) for name in names}


def _name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


class _Analysis:
    """All tables only grow, and passes over the program are made until none does."""

    frame: _Frame

    def __init__(self, find: Callable[[str, str], Module | None]) -> None:
        self.changed = True
        self.found: set[Place] = set()
        self.scopes: dict[ast.AST, _Scope] = {}
        self._find = find
        self._contents: dict[Hashable, Value] = {}  # of objects, and of a tuple's places
        self._attributes: dict[Hashable, Value] = {}
        self._results: dict[Hashable, Value] = {}
        self._lengths: dict[Hashable, int] = {}  # of tuples
        self._methods: set[ast.AST] = set()
        self._visited: dict[Hashable, Place | None] = {}  # in this pass, and the last use in each
        self._uses: list[Place] = []  # of opened values, in this pass

    def begin(self) -> None:
        self.changed, self._visited, self._uses = False, {}, []

    # Values

    def _add(self, table: dict[Hashable, Value], key: Hashable, value: Value) -> None:
        if not value <= (old := table.get(key, NOTHING)):
            table[key], self.changed = old | value, True

    def _marks(self, *values: Value) -> Value:
        """Of the values and of all that they contain."""
        seen, new = NOTHING, _union(values)
        while new:
            seen |= new
            new = _union(self._contents.get(x, NOTHING) for x in new) - seen
        return seen & _MARKS

    def _made(self, node: ast.AST, *contents: Value) -> Value:
        self._add(self._contents, node, _union(contents))
        return frozenset({node})

    def _tuple(self, node: ast.AST, parts: Sequence[Value]) -> Value:
        self._lengths[node] = len(parts)
        for at, part in enumerate(parts):
            self._add(self._contents, (node, at), part)
        return self._made(node, *parts)

    def _element(self, value: Value, at: object = None) -> Value:
        """What indexing gives. Of an array, that may be a view."""
        return (value & _MARKS) | _union(
            self._contents.get((x, at), NOTHING)
            if at in range(self._lengths.get(x, 0))
            else self._contents.get(x, NOTHING) | ({x} if isinstance(x, ast.Call) else NOTHING)
            for x in value
        )

    def _chosen(self, value: Value) -> Value:
        return value | {DERIVED} if self.frame.decided else value

    def _change(self, target: Value, value: Value) -> None:
        for each in target:
            if isinstance(each, ast.expr):
                self._add(self._contents, each, self._chosen(value))
                for at in range(self._lengths.get(each, 0)):
                    self._add(self._contents, (each, at), self._chosen(value))

    def _place(self, node: Any, value: Value) -> Place | None:
        """The node's place, if its value depends on an opened one."""
        if self._marks(value) <= {SECRET}:
            return None
        self._uses.append(place := Place(self.frame.scope.module.file, node.lineno))
        return place

    def _compute(self, node: ast.AST, *operands: Value, stores: bool = False) -> Value:
        """The marks of a result. A computation on a secret is where steering is found."""
        marks = self._marks(*operands)
        here = self._place(node, marks)
        if SECRET in marks and not stores and (cause := self.frame.decided or here):
            self.found.add(cause)
            return frozenset({SECRET})  # so that the lines which follow from it are not listed
        return (marks & {SECRET}) | ({DERIVED} if here else NOTHING)

    @contextmanager
    def _under(self, place: Place | None) -> Iterator[None]:
        frame = self.frame
        before, frame.branch = frame.branch, frame.branch or place
        yield
        frame.branch = before

    # Names

    def _look_up(self, name: str) -> Value:
        frame, scope = self.frame, self.frame.scope
        if name in frame.names and name not in frame.outer_names:
            return frame.names[name] | scope.foreign.get(name, NOTHING)
        return self._owner(name).ever.get(name, NOTHING)

    def _owner(self, name: str) -> _Scope:
        """The nearest enclosing scope that has the name, or else the module's."""
        scope = self.frame.scope
        while scope.outer is not None:
            scope = scope.outer
            if name in scope.ever:
                break
        return scope

    def _bind(self, name: str, value: Value) -> None:
        frame, value = self.frame, self._chosen(value)
        if name in frame.outer_names:
            scope = self._owner(name)
            self._add(scope.ever, name, value)
            self._add(scope.foreign, name, value)
        else:
            frame.names[name] = value
            frame.scope.ever.setdefault(name, NOTHING)
            self._add(frame.scope.ever, name, value)

    def _assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(id=name):
                self._bind(name, value)
            case ast.Starred(value=inner):
                self._assign(inner, value)
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                starred = any(isinstance(x, ast.Starred) for x in targets)
                for at, inner in enumerate(targets):
                    self._assign(inner, self._element(value, None if starred else at))
            case ast.Attribute(value=inner, attr=name):
                if SECRET in self._value(inner) and name in ("data", "grad", "requires_grad"):
                    self._compute(target, frozenset({SECRET}), value)
                self._add(self._attributes, name, self._chosen(value))
            case ast.Subscript(value=inner, slice=index):
                whole, key = self._value(inner), self._value(index)
                if SECRET in whole:
                    self._compute(target, whole, key, value)
                self._change(whole, value | (self._marks(key) - {SECRET}))

    def load(self, module: Module) -> _Scope:
        scope = self.scopes.setdefault(module.tree, _Scope(module))
        if module.tree not in self._visited:
            self._visited[module.tree] = None
            self._run(_Frame(scope, {}), module.tree.body)
        return scope

    def _import(self, name: str) -> tuple[Value, dict[Hashable, Value]]:
        """A module's value, and those of its names."""
        if name.partition(".")[0] == "mpcnet":
            return frozenset({SECRET}), {}
        if (module := self._find(name, self.frame.scope.module.package)) is None:
            return NOTHING, {}
        names = self.load(module).ever
        for key, value in list(names.items()):
            self._add(self._attributes, key, value)
        return NOTHING, names

    # Calls

    def _run(self, frame: _Frame, body: Sequence[ast.stmt] | ast.expr) -> Value:
        outer, self.frame = getattr(self, "frame", frame), frame
        if isinstance(body, ast.expr):
            frame.result = self._value(body)
        else:
            self._block(body)
        self.frame = outer
        return frame.result

    def _define(self, node: Function) -> Value:
        outer = self.frame.scope
        self.scopes.setdefault(node, _Scope(outer.module, outer))
        defaults = filter(None, (*node.args.defaults, *node.args.kw_defaults))
        self._add(self._results, node, _union(map(self._value, defaults)))
        return frozenset({node})

    def invoke(
        self,
        callee: Value,
        args: Sequence[Value],
        keywords: dict[str, Value],
        spread: Value = NOTHING,
        receiver: Value = NOTHING,
    ) -> Value:
        """Call each of the program's functions in `callee`. `spread` may be any argument."""
        result = NOTHING
        for node in callee:
            if not isinstance(node, Function):
                continue
            given, signature = [*[receiver] * (node in self._methods), *args], node.args
            plain = [x.arg for x in (*signature.posonlyargs, *signature.args)]
            default = spread | self._results.get(node, NOTHING)
            names = dict.fromkeys((*plain, *(x.arg for x in signature.kwonlyargs)), default)
            rest = [*given[len(plain) :], *(x for k, x in keywords.items() if k not in names)]
            names |= {k: x | spread for k, x in zip(plain, given, strict=False)}
            names |= {k: x for k, x in keywords.items() if k in names}
            for extra in filter(None, (signature.vararg, signature.kwarg)):
                names[extra.arg] = self._made(extra, spread, *rest)
            result |= self._enter(node, names)
        return result

    def _enter(self, node: Function, names: dict[str, Value]) -> Value:
        scope, decided = self.scopes[node], self.frame.decided
        key = node, decided, *names.values()
        if key not in self._visited:
            self._visited[key], uses = None, len(self._uses)
            for name, value in names.items():
                scope.ever.setdefault(name, NOTHING)
                self._add(scope.ever, name, value)
            self._add(self._results, key, self._run(_Frame(scope, names, decided), node.body))
            self._visited[key] = self._uses[-1] if self._uses[uses:] else None
        elif use := self._visited[key]:
            self._uses.append(use)
        return self._results.get(key, NOTHING)

    def _call(self, node: ast.Call, discarded: bool = False) -> Value:
        name, receiver = _name(node.func), NOTHING
        if isinstance(node.func, ast.Attribute):
            receiver = self._value(node.func.value)
            callee = self._attribute(receiver, name)
        else:
            callee = self._value(node.func)
        args = list(map(self._value, node.args))
        keywords = {x.arg or "**": self._value(x.value) for x in node.keywords}
        given, spread = _union([*args, *keywords.values()]), NOTHING
        if "**" in keywords or any(isinstance(x, ast.Starred) for x in node.args):
            spread = given | self._element(given)
        if "reveal_loss" in keywords or "reveal_loss" in given | spread:
            for attribute in _HISTORY:
                self._add(self._attributes, attribute, frozenset({DERIVED}))

        with self._under(self._place(node, callee & {DERIVED})):
            own = self.invoke(callee, args, keywords, spread, receiver)
        if classes := [x for x in callee if isinstance(x, ast.ClassDef)]:
            instance = self._made(node, given) | (callee & _MARKS)
            for method in (x for each in classes for x in each.body if isinstance(x, Function)):
                if method.name == "__init__":
                    self.invoke(frozenset({method}), args, keywords, spread, instance)
                elif method.name == "forward" or method.name.startswith("__"):  # called unseen
                    found = self.invoke(frozenset({method}), [], {}, frozenset({SECRET}), instance)
                    self._made(node, found)
            return instance
        if REVEAL in callee:
            self._compute(node, frozenset({SECRET}), receiver, given)
            return self._made(node) | {OPENED}
        if any(isinstance(x, Function) for x in callee) and not callee & _MARKS:
            return own
        return own | self._call_library(node, callee | receiver, args, keywords, discarded)

    def _call_library(
        self,
        node: ast.Call,
        callee: Value,
        args: Sequence[Value],
        keywords: dict[str, Value],
        discarded: bool,
    ) -> Value:
        """Any argument may reach the result, and a function among them is called with the rest."""
        name, given = _name(node.func), _union([*args, *keywords.values()])
        if name == "len":
            return self._marks(given) & {DERIVED}
        data = frozenset(x for x in given if not isinstance(x, Function))
        with self._under(self._place(node, self._marks(data) & {DERIVED})):
            back = self.invoke(given, [], {}, data | self._element(data))
        back |= {OPENED} if REVEAL in given else NOTHING
        if name == "map" and given & {REVEAL, *filter(self.scopes.__contains__, given)}:
            return self._made(node, back)
        if name != "partial":  # such as a minimizer, whose next call depends on the last result
            with self._under(self._place(node, back)):
                self.invoke(given, [], {}, data | self._marks(back) - {SECRET})
        stores = bool(_STORES.fullmatch(name))
        marks = self._compute(node, callee, given, stores=stores)
        if name == "cg" and keywords.keys() & {"rtol", "atol", "**"}:
            return self._tuple(node, [marks, frozenset({DERIVED})])
        if (discarded or name == "setdefault") and name != "print" and SECRET not in callee:
            objects = frozenset(x for x in callee if isinstance(x, ast.expr))
            self._change(objects or _union(args[: not stores]), given)
        self._change(keywords.get("out", NOTHING), marks)
        if SECRET in marks and not stores:
            return marks | self._marks(back) | (given & {REVEAL})
        functions = given - data  # as `partial` or a decorator returns them
        return marks | functions | self._made(node, data, back, self._element(callee))

    # Expressions

    def _attribute(self, owner: Value, name: str) -> Value:
        known = self._attributes.get(name, NOTHING)
        if name in _PUBLIC:
            return known | self._marks(owner) - ({SECRET, OPENED} if name in _LAYOUT else {SECRET})
        return known | self._element(owner) | ({REVEAL} if name == REVEAL else NOTHING)

    def _value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(value="reveal" | "reveal_loss" as word):  # as for `getattr`
                return frozenset({word})
            case ast.Name(id=name):
                return self._look_up(name)
            case ast.Attribute(value=inner, attr=name):
                owner = self._value(inner)
                value = self._attribute(owner, name)
                getters = (x for x in value if "property" in map(_name, _decorators(x)))
                return value | self.invoke(frozenset(getters), [], {}, receiver=owner)
            case ast.Call():
                return self._call(node)
            case ast.Lambda():
                return self._define(node)
            case ast.Starred(value=inner):
                return self._element(self._value(inner))
            case ast.NamedExpr(target=target, value=inner):
                self._assign(target, value := self._value(inner))
                return value
            case ast.Tuple(elts=parts) if not any(isinstance(x, ast.Starred) for x in parts):
                return self._tuple(node, list(map(self._value, parts)))
            case ast.Tuple(elts=parts) | ast.List(elts=parts) | ast.Set(elts=parts):
                return self._made(node, *map(self._value, parts))
            case ast.Dict(keys=keys, values=values):
                names = _union(map(self._value, filter(None, keys))) - {SECRET}
                return self._made(node, names, *map(self._value, values))
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehend(node)
            case ast.Subscript(value=inner, slice=index):
                whole, key = self._value(inner), self._value(index)
                marks = self._compute(node, whole & {SECRET}, key, stores=SECRET not in whole)
                part = self._element(
                    whole, index.value if isinstance(index, ast.Constant) else None
                )
                return part | (marks & {DERIVED})
            case ast.Compare(
                left=left, ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant(value=None)]
            ):
                return self._value(left) & {DERIVED}
            case ast.BoolOp(values=[first, *others]):
                value = self._value(first)
                for other in others:
                    with self._under(self._place(node, value)):
                        value |= self._chosen(self._value(other))
                return value
            case ast.IfExp(test=test, body=body, orelse=other):
                with self._under(self._place(test, self._value(test))):
                    return self._chosen(self._value(body) | self._value(other))
            case ast.Yield(value=inner) | ast.YieldFrom(value=inner):
                value = self._chosen(self._value(inner) if inner else NOTHING)
                self.frame.result |= self._made(node, value)
                return NOTHING
        operands = [self._value(x) for x in ast.iter_child_nodes(node) if isinstance(x, ast.expr)]
        if isinstance(node, ast.JoinedStr | ast.FormattedValue):
            return self._compute(node, *operands, stores=True) - {SECRET}
        marks = self._compute(node, *operands)
        if isinstance(node, ast.BinOp) and SECRET not in marks:  # which may be a list
            return marks | self._made(node, *map(self._element, operands))
        return marks

    def _comprehend(
        self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp
    ) -> Value:
        frame = self.frame
        names, branch = dict(frame.names), frame.branch
        for loop in node.generators:
            items = self._value(loop.iter)
            frame.branch = frame.branch or self._place(loop.iter, self._marks(items) & {DERIVED})
            self._assign(loop.target, self._element(items))
            for test in loop.ifs:
                place = self._place(test, self._value(test))
                frame.branch = frame.branch or place
        if isinstance(node, ast.DictComp):
            value = self._marks(self._value(node.key)) - {SECRET} | self._value(node.value)
        else:
            value = self._value(node.elt)
        value, frame.branch = self._chosen(value), branch
        targets = {_name(x) for loop in node.generators for x in ast.walk(loop.target)}
        frame.names |= {name: names[name] for name in targets & names.keys()}
        return self._made(node, value)

    # Statements

    def _block(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            self._statement(statement)

    def _either(self, *ways: Callable[[], object]) -> None:
        """Take each way from the present names, and join what they leave."""
        frame, before, after = self.frame, self.frame.names, []
        for way in ways:
            frame.names = dict(before)
            way()
            after.append(frame.names)
        frame.names = _joined(after)

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While) -> None:
        frame, broke, before = self.frame, self.frame.broke, None

        def turn() -> None:
            if isinstance(node, ast.While):
                place = self._place(node.test, self._value(node.test))
                frame.broke = frame.broke or place
            else:
                self._assign(node.target, self._element(items))
            start = len(frame.jumps)
            self._block(node.body)
            frame.names = _joined([frame.names, *frame.jumps[start:]])
            del frame.jumps[start:]

        if not isinstance(node, ast.While):
            items = self._value(node.iter)
            frame.broke = broke or self._place(node.iter, self._marks(items) & {DERIVED})
        while before != (before := (dict(frame.names), frame.decided)):
            self._either(turn, tuple)
        self._either(lambda: self._block(node.orelse), tuple)
        frame.broke = broke

    def _attempt(self, body: Sequence[ast.stmt]) -> None:
        """A block whose errors are caught, so any use of an opened value decides what follows."""
        frame, states = self.frame, []
        for statement in body:
            states.append(dict(frame.names))
            uses = len(self._uses)
            self._statement(statement)
            if self._uses[uses:] and not frame.branch:
                frame.branch = self._uses[uses]
                self._statement(statement)
        frame.names = _joined([frame.names, *states])

    def _statement(self, node: ast.stmt) -> None:
        frame = self.frame
        match node:
            case ast.Expr(value=ast.Call() as call):
                self._call(call, discarded=True)
            case ast.Assign(targets=targets, value=inner):
                value = self._value(inner)
                for target in targets:
                    self._assign(target, value)
            case ast.AnnAssign(target=target, value=ast.expr() as inner):
                self._assign(target, self._value(inner))
            case ast.AugAssign(target=target, value=inner):
                old, value = self._value(target), self._value(inner)
                self._change(old, value - {SECRET})
                self._assign(target, old | self._compute(node, old, value))
            case ast.Return(value=inner):
                frame.result |= self._chosen(self._value(inner) if inner else NOTHING)
                frame.returned = frame.decided
            case ast.Raise(exc=ast.Call(args=args)):  # making one of mpcnet's errors is no step
                self._place(node, _union(map(self._value, args)))
            case ast.Break() | ast.Continue():
                frame.broke = frame.decided
                frame.jumps.append(dict(frame.names))
            case ast.If(test=ast.Compare(left=ast.Name(id="__name__"), ops=[ast.Eq()])):
                self._block(node.orelse)  # the program is not run as a script
            case ast.If(test=test, body=body, orelse=other):
                with self._under(self._place(test, self._value(test))):
                    self._either(lambda: self._block(body), lambda: self._block(other))
            case ast.Match(subject=subject, cases=cases):
                value = self._value(subject)
                with self._under(self._place(subject, value)):
                    self._either(*(partial(self._case, case, value) for case in cases), tuple)
            case ast.For() | ast.AsyncFor() | ast.While():
                self._loop(node)
            case ast.With(items=items, body=body) | ast.AsyncWith(items=items, body=body):
                for item in items:
                    value = self._value(item.context_expr)
                    if item.optional_vars:
                        self._assign(item.optional_vars, value | self._element(value))
                calls = (getattr(x.context_expr, "func", node) for x in items)
                with self._under(None):
                    (self._attempt if "suppress" in map(_name, calls) else self._block)(body)
            case ast.Try() | ast.TryStar():
                with self._under(None):
                    (self._attempt if node.handlers else self._block)(node.body)
                    bodies = (node.orelse, *(x.body for x in node.handlers))
                    self._either(*(partial(self._block, body) for body in bodies))
                self._block(node.finalbody)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                value = self._define(node)
                for decorator in node.decorator_list:
                    value |= self.invoke(self._value(decorator), [value], {})
                self._bind(node.name, value)
            case ast.ClassDef():
                self._class(node)
            case ast.Global(names=names) | ast.Nonlocal(names=names):
                frame.outer_names.update(names)
            case ast.Import(names=aliases):
                for alias in aliases:
                    value, _ = self._import(alias.name)
                    self._bind(alias.asname or alias.name.partition(".")[0], value)
            case ast.ImportFrom(module=name, names=aliases, level=level):
                source = "." * level + (name or "")
                value, known = self._import(source)
                for alias in aliases:
                    self._import(f"{source}{'.' * bool(name)}{alias.name}")
                    for key in map(str, list(known)) if alias.name == "*" else [alias.name]:
                        self._bind(alias.asname or key, value | known.get(key, NOTHING))
            case _:
                for child in ast.iter_child_nodes(node):
                    if isinstance(child, ast.expr):
                        self._place(node, self._value(child))

    def _case(self, case: ast.match_case, subject: Value) -> None:
        for pattern in ast.walk(case.pattern):
            if name := getattr(pattern, "name", None) or getattr(pattern, "rest", None):
                self._bind(name, subject | self._element(subject))
        if case.guard:  # which decides about the later cases too
            frame = self.frame
            frame.branch = self._place(case.guard, self._value(case.guard)) or frame.branch
        self._block(case.body)

    def _class(self, node: ast.ClassDef) -> None:
        outer = self.frame.scope
        scope = self.scopes.setdefault(node, _Scope(outer.module, outer))
        self._run(frame := _Frame(scope, {}), node.body)
        for name, value in frame.names.items():
            self._add(self._attributes, name, value)
        self._methods |= {x for x in node.body if "staticmethod" not in map(_name, _decorators(x))}
        self._bind(node.name, _union(map(self._value, node.bases)) | {node})


def _decorators(node: object) -> Sequence[ast.expr]:
    return getattr(node, "decorator_list", ())
