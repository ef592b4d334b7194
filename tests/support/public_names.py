"""Reads the public interface off the product, as one fact for each name that the manual shows.

`python -m tests.support.public_names` writes tests/public_names.txt anew.
"""

import dataclasses
import dis
import inspect
import re
import typing
from functools import cache
from importlib import import_module
from pathlib import Path

import treadle

ROOT = Path(__file__).parents[2]
PINNED = ROOT / "tests" / "public_names.txt"
HEAD = """\
# Every name that the manual shows. Lines may be added; none may change or go once it is released.
# After showing a name, run: python -m tests.support.public_names
"""
MODULES = [
    "treadle",
    "treadle.ops",
    "treadle.server",
    "treadle.graph",
    "treadle.weights",
    "treadle.backends",
    "treadle.architectures.blocks",
    "treadle.architectures.mixture",
    "treadle.architectures.latent",
]
# Python calls these for operators and statements, so a page shows them without naming them.
_OPERATORS = ["add", "sub", "mul", "truediv", "call", "contains", "enter", "exit", "iter", "len"]
_MODEL = ROOT / "tests" / "engine" / "kept" / "model"


def current():
    return dict([*_python(), *_commands(), *_variables(), *_server()])


def pinned():
    lines = [line for line in PINNED.read_text("utf-8").splitlines() if line and line[0] != "#"]
    return dict(line.split(": ", 1) for line in lines)


@cache
def _manual():
    """The code on each page. architecture.md is left out, since it describes the insides."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    texts = [page.read_text("utf-8") for page in pages if page.name != "architecture.md"]
    code = [" ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL)) for text in texts]
    return code + [path.read_text("utf-8") for path in ROOT.glob("examples/*.py")]


@cache
def _words():
    return [set(re.findall(r"\w+", page)) for page in _manual()]


def is_shown(name, *owners):
    """Whether a page has this name and, if any owners are given, one of them too."""
    spellings = {each for owner in owners for each in (owner, owner.lower())}
    return any(name in page and (not owners or spellings & page) for page in _words())


def _is_spelled(text):
    pattern = re.compile(rf"(?<![\w-]){re.escape(text)}(?!(?<=\w)[\w-])")
    return any(map(pattern.search, _manual()))


def _python():
    classes = {}  # each with its path, and the words by which a page may refer to it
    returned = []
    for path in MODULES:
        module, tail = import_module(path), path.rpartition(".")[2]
        for name in getattr(module, "__all__", vars(module)):
            value = getattr(module, name)
            is_own = path == "treadle" or getattr(value, "__module__", "").startswith(path)
            if not (is_own and is_shown(name, tail)):
                continue
            if inspect.isclass(value):
                classes.setdefault(value, (f"{path}.{name}", [name]))
                yield from _class(f"{path}.{name}", value)
            elif not callable(value):
                yield f"{path}.{name}", "module" if inspect.ismodule(value) else _spelled(value)
            elif path == "treadle" or _is_spelled(f"{name}(") or _is_spelled(f"{tail}.{name}"):
                yield from _function(f"{path}.{name}", value)
                returned += [(kind, f"{path}.{name}", name) for kind in _returned_by(value)]
    for kind, path, name in returned:
        classes.setdefault(kind, (path, [name, kind.__name__]))
    queue = list(classes)
    for kind in queue:  # it grows by the classes that these hand out, which go by their route
        path, owners = classes[kind]
        for name, value, hint in _members(kind):
            if name.strip("_") in _OPERATORS or (name[0] != "_" and is_shown(name, *owners)):
                yield from _member(f"{path}.{name}", value)
                for inner in _classes_in(hint):
                    if inner not in classes:
                        classes[inner] = f"{path}.{name}", [name, inner.__name__]
                        queue.append(inner)
    yield from _load_options()
    for name in filter(is_shown, treadle.GenerationOptions.__annotations__):
        yield f"treadle.Model.generate({name})", "by name"
    for key in filter(is_shown, treadle.Scheduler(pages=1).stats()):
        yield f"treadle.Scheduler.stats()[{key!r}]", "key"


def _load_options():
    from treadle.options.loading import LoadOptions

    named = inspect.signature(treadle.load).parameters
    for field in dataclasses.fields(LoadOptions):
        if field.name not in named and is_shown(field.name):
            yield f"treadle.load({field.name})", f"by name{_default(field)}"


def _class(path, kind):
    bases = [base.__name__ for base in kind.__mro__[1:-2]] if issubclass(kind, Exception) else []
    yield path, f"a kind of {', '.join(bases)}" if bases else "class"
    if any(re.search(rf"\b{kind.__name__}\(", page) for page in _manual()) and not bases:
        yield from _parameters(path, inspect.signature(kind).parameters.values())


def _members(kind):
    """Each one's name, its function or else a word for what it is, and the type that it gives."""
    own = [base for base in reversed(kind.__mro__) if base.__module__.startswith("treadle")]
    word = "key" if typing.is_typeddict(kind) else "attribute"
    members = dict.fromkeys(_set_by_constructor(kind), (word, None))
    for base in own:
        for name, value in vars(base).items():
            function = getattr(value, "__func__", getattr(value, "fget", value))
            hint = getattr(function, "__annotations__", {}).get("return")
            is_method = inspect.isfunction(value) or isinstance(value, staticmethod | classmethod)
            members[name] = getattr(kind, name) if is_method else word, hint
        members |= {name: (word, hint) for name, hint in inspect.get_annotations(base).items()}
    return [(name, *members[name]) for name in sorted(members)]


def _set_by_constructor(kind):
    if not inspect.isfunction(kind.__init__):
        return []
    return [op.argval for op in dis.get_instructions(kind.__init__) if op.opname == "STORE_ATTR"]


def _member(path, value):
    return [(path, value)] if isinstance(value, str) else _function(path, value)


def _returned_by(function):
    return _classes_in(inspect.get_annotations(function).get("return"))


def _classes_in(hint):
    if inspect.isclass(hint) and hint.__module__.startswith("treadle"):
        yield hint
    for inner in typing.get_args(hint):
        yield from _classes_in(inner)


def _default(field):
    return "" if field.default is dataclasses.MISSING else f", default {_spelled(field.default)}"


def _function(path, function):
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    yield path, "async function" if is_async else "function"
    parameters = inspect.signature(function).parameters.values()
    yield from _parameters(path, [each for each in parameters if each.name != "self"])


def _parameters(path, parameters):
    """A required one goes by its place, as a page may pass it without naming it."""
    owner = path.rpartition(".")[2]
    for place, each in enumerate(parameters, 1):
        is_required = each.default is each.empty
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path}({'*' if each.kind is each.VAR_POSITIONAL else '**'})", "any more"
        elif is_shown(each.name, owner):
            how = "by name" if each.kind is each.KEYWORD_ONLY else f"place {place} or by name"
            default = "required" if is_required else f"default {_spelled(each.default)}"
            yield f"{path}({each.name})", f"{how}, {default}"
        elif is_required:
            yield f"{path}(<argument {place}>)", "required"


def _spelled(value):
    """A record's own fields are pinned apart, and may grow."""
    return f"{type(value).__name__}()" if dataclasses.is_dataclass(value) else repr(value)


def _commands():
    from treadle.cli.dispatch import commands

    named = {f"treadle {name}": command for name, command in commands.commands.items()}
    for name, command in {"treadle": commands, **named}.items():
        yield f"$ {name}", "command"
        place = 0
        for parameter in command.params:
            info = parameter.to_info_dict()
            facts = ["switch" if info.get("is_flag") else info["type"]["name"].split()[0].lower()]
            facts += ["repeatable"] * bool(info["multiple"] or info["nargs"] < 0)
            if info["required"]:
                facts.append("required")
            elif isinstance(info["default"], str | int | float) and info["default"] is not False:
                facts.append(f"default {info['default']!r}")
            facts += [f"or {info['envvar']}"] * bool(info["envvar"])
            if info["param_type_name"] == "argument":
                place += 1
                yield f"$ {name} <argument {place}>", ", ".join(facts)
            else:
                for flag in filter(_is_flag_shown, (*info["opts"], *info["secondary_opts"])):
                    yield f"$ {name} {flag}", ", ".join(facts)


def _is_flag_shown(flag):
    """The manual says that a flag is its Python option with dashes."""
    option = flag.removeprefix("--").removeprefix("no-").replace("-", "_")
    return _is_spelled(flag) or is_shown(option)


def _variables():
    """Those that are spelled out in the source. A flag's own is with the flag."""
    source = "".join(path.read_text("utf-8") for path in Path(treadle.__path__[0]).rglob("*.py"))
    for name in filter(is_shown, sorted(set(re.findall(r'"(TREADLE_[A-Z_]+)"', source)))):
        yield f"${name}", "variable"


def _server():
    from fastapi.testclient import TestClient
    from prometheus_client.parser import text_string_to_metric_families

    from treadle.server import ServerSettings, create_app

    app = create_app(ServerSettings(sources=(str(_MODEL),), load_options={"threads": 1}))
    for route in sorted(set(_routes(app.routes))):
        if _is_spelled(re.sub(r"\{.*", "", route.split()[1]).rstrip("/") or "/"):
            yield route, "route"
    with TestClient(app, base_url="http://127.0.0.1") as client:
        client.post("/v1/completions", json={"prompt": "a", "max_tokens": 2}).raise_for_status()
        families = list(text_string_to_metric_families(client.get("/metrics").text))
    for family in sorted(families, key=lambda family: family.name):
        short = family.name.removeprefix("treadle_")
        spellings = [each + end for each in (short, family.name) for end in ("", "_total")]
        if short != family.name and any(map(is_shown, spellings)):
            labels = sorted({label for each in family.samples for label in each.labels} - {"le"})
            yield (
                f"metric {family.name}",
                " by ".join([family.type, *[", ".join(labels)] * bool(labels)]),
            )


def _routes(routes):
    for route in routes:
        if inner := getattr(route, "original_router", None):  # newer FastAPIs nest what is included
            yield from _routes(inner.routes)
        else:
            yield from (f"{method} {route.path}" for method in getattr(route, "methods", ["MOUNT"]))


if __name__ == "__main__":
    facts = "".join(f"{name}: {fact}\n" for name, fact in current().items())
    PINNED.write_text(HEAD + facts, "utf-8")
