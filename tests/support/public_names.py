"""Reads the public interface off the product, as one fact for each name.

`python -m tests.support.public_names` writes tests/public_names.txt anew.
"""

import dataclasses
import dis
import inspect
import re
import typing
from importlib import import_module
from pathlib import Path

import treadle

PINNED = Path(__file__).parents[1] / "public_names.txt"
HEAD = """\
# Every public name. Lines may be added; none may change or go, since users rely on them.
# After adding a name, run: python -m tests.support.public_names
"""
# The public modules, and their public names. None stands for the module's `__all__`.
MODULES = {
    "treadle": None,
    "treadle.ops": None,
    "treadle.scheduling": None,
    "treadle.server": "ServerSettings create_app",
    "treadle.graph": "Alibi Expert Graph Projection Trace Value",
    "treadle.weights": "Tensor Weights",
    "treadle.backends": "Backend Function Storage Draw Media Sampling",
    "treadle.architectures.blocks": (
        "decoder embed gated_mlp gpt_layer head layer_norm linear mlp rms_norm self_attention"
    ),
    "treadle.architectures.mixture": "mixture_of_experts mlp_or_experts",
    "treadle.architectures.latent": "latent_attention",
}
# Only Treadle makes these, so their constructors are its own affair.
_HANDED_OUT = "Model Session Manager Tokenizer ImageProcessor VisionEncoder Weights Graph"
# What users can reach, but only Treadle's other packages or FastAPI have a use for.
_INTERNAL = re.compile(
    r"\.(Value\.record|Tensor\.(release|rearranged|reshaped)|Weights\.check_all_taken)\b"
    r"|oauth2-redirect"
)
_PROTOCOLS = "__add__ __call__ __contains__ __enter__ __exit__ __iter__ __len__"
_MODEL = Path(__file__).parents[1] / "engine" / "kept" / "model"


def current():
    facts = [*_python(), *_commands(), *_variables(), *_server()]
    return {name: fact for name, fact in facts if not _INTERNAL.search(name)}


def pinned():
    lines = [line for line in PINNED.read_text("utf-8").splitlines() if line and line[0] != "#"]
    return dict(line.split(": ", 1) for line in lines)


def _python():
    homes = {}  # each class is described once, under its first name
    for path, names in MODULES.items():
        module = import_module(path)
        for name in names.split() if names else module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value):
                if homes.setdefault(value, f"{path}.{name}") != f"{path}.{name}":
                    yield f"{path}.{name}", f"the same as {homes[value]}"
            elif callable(value):
                yield from _function(f"{path}.{name}", value)
            else:
                yield f"{path}.{name}", "module" if inspect.ismodule(value) else _shown(value)
    classes = list(homes)
    for kind in classes:  # it grows by the classes that these hand out
        yield from _class(homes.get(kind, f"(unexported) {kind.__name__}"), kind)
        classes += [each for each in dict.fromkeys(_handed_out_by(kind)) if each not in classes]
    yield from _fields("treadle.load(**options)", _setup(), "option")
    yield from ((f"treadle.Scheduler.stats()[{k!r}]", "key") for k in _scheduler_stats())


def _setup():
    from treadle.options.loading import LoadOptions

    named = inspect.signature(treadle.load).parameters
    return [f for f in dataclasses.fields(LoadOptions) if f.name not in named and f.name[0] != "_"]


def _scheduler_stats():
    return treadle.Scheduler(pages=1).stats()


def _class(name, kind):
    bases = [base.__name__ for base in kind.__mro__[1:-2]] if issubclass(kind, Exception) else []
    yield name, f"a kind of {', '.join(bases)}" if bases else "class"
    fields = []
    if typing.is_typeddict(kind):
        yield from ((f"{name}[{key!r}]", "key") for key in kind.__annotations__)
    elif dataclasses.is_dataclass(kind):
        fields = [field for field in dataclasses.fields(kind) if field.name[0] != "_"]
        yield from _fields(name, fields, "field")
        fields = [field.name for field in fields]
    elif fields := getattr(kind, "_fields", []):
        yield (
            name + "(*)",
            f"a tuple of {', '.join(fields)}",
        )  # callers unpack it, so it cannot grow
        yield from (
            (f"{name}.{k}", f"default {_shown(v)}") for k, v in kind._field_defaults.items()
        )
    elif inspect.isfunction(kind.__init__) and kind.__init__.__module__.startswith("treadle"):
        if kind.__name__ not in _HANDED_OUT.split():
            yield from _function(f"{name}.__init__", kind.__init__, skipped=1)
        yield from ((f"{name}.{each}", "attribute") for each in _attributes(kind))
    for member, value in _members(kind):
        if inspect.isfunction(value):
            yield from _function(f"{name}.{member}", value, skipped=1)
        elif isinstance(value, staticmethod | classmethod):
            yield from _function(f"{name}.{member}", getattr(kind, member))
        elif member not in fields:
            yield f"{name}.{member}", "attribute"


def _attributes(kind):
    """Those that its constructor sets."""
    stores = (op.argval for op in dis.get_instructions(kind.__init__) if op.opname == "STORE_ATTR")
    return sorted({name for name in stores if name[0] != "_"})


def _members(kind):
    own = [base for base in reversed(kind.__mro__) if base.__module__.startswith("treadle")]
    members = {name: value for base in own for name, value in vars(base).items()}
    return sorted((k, v) for k, v in members.items() if k[0] != "_" or k in _PROTOCOLS.split())


def _handed_out_by(kind):
    hints = [hint for name, hint in inspect.get_annotations(kind).items() if name[0] != "_"]
    for _, value in _members(kind):
        hints.append(getattr(getattr(value, "fget", value), "__annotations__", {}).get("return"))
    for hint in hints:
        hints += typing.get_args(hint)
        if inspect.isclass(hint) and hint.__module__.startswith("treadle"):
            yield hint


def _fields(owner, fields, word):
    for place, field in enumerate(fields, 1):
        fact = word if field.kw_only else f"{word} {place}"
        if field.default_factory is not dataclasses.MISSING:
            fact += f", default {_shown(field.default_factory())}"
        elif field.default is not dataclasses.MISSING:
            fact += f", default {_shown(field.default)}"
        yield f"{owner}.{field.name}", fact


def _function(name, function, skipped=0):
    parameters = list(inspect.signature(function).parameters.values())[skipped:]
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    yield name, "async function" if is_async else "function"
    for place, each in enumerate(parameters, 1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name}({'*' if each.kind is each.VAR_POSITIONAL else '**'})", "any more"
            continue
        how = {each.KEYWORD_ONLY: "by name", each.POSITIONAL_ONLY: f"place {place}"}
        default = "required" if each.default is each.empty else f"default {_shown(each.default)}"
        yield (
            f"{name}({each.name})",
            f"{how.get(each.kind, f'place {place} or by name')}, {default}",
        )


def _shown(value):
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
                for flag in (*info["opts"], *info["secondary_opts"]):
                    yield f"$ {name} {flag}", ", ".join(facts)


def _variables():
    """Those that are spelled out in the source. A flag's own is with the flag."""
    source = "".join(path.read_text("utf-8") for path in Path(treadle.__path__[0]).rglob("*.py"))
    for name in sorted(set(re.findall(r'"(TREADLE_[A-Z_]+)"', source))):
        yield f"${name}", "variable"


def _server():
    from fastapi.testclient import TestClient
    from prometheus_client.parser import text_string_to_metric_families

    from treadle.server import ServerSettings, create_app

    app = create_app(ServerSettings(sources=(str(_MODEL),), load_options={"threads": 1}))
    yield from ((route, "route") for route in sorted(set(_routes(app.routes))))
    with TestClient(app, base_url="http://127.0.0.1") as client:
        client.post("/v1/completions", json={"prompt": "a", "max_tokens": 2}).raise_for_status()
        families = list(text_string_to_metric_families(client.get("/metrics").text))
    for family in sorted(families, key=lambda family: family.name):
        if family.name.startswith("treadle_") and not family.name.endswith("_created"):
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
