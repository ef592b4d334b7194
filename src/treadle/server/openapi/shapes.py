"""A short notation for the shape of JSON, and its translation to JSON Schema.

A dict is an object, and a key that ends in "?" may be absent. A list of one shape is an array, and
a tuple is any of its shapes. A string or a bool stands for itself, and a type for its values.
"""

from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

REFERENCE = "#/components/schemas/{model}"
AnyObject = dict[str, Any]


@dataclass(frozen=True)
class Named:
    """A shape that the document lists among its components."""

    name: str
    shape: object
    description: str = ""


@dataclass(frozen=True)
class ReplyShape:
    """A route's successful reply: whole, as server-sent events, or as lines of JSON."""

    whole: object
    event: object = None
    line: object = None


def schema_of(shape: Any, components: dict[str, Any]) -> dict[str, Any]:
    """Translates a shape, and adds to `components` those that it refers to."""
    match shape:
        case Named(name, inner, description):
            if name not in components:
                described = {"description": description} if description else {}
                components[name] = described | schema_of(inner, components)
            return {"$ref": REFERENCE.format(model=name)}
        case dict():
            fields = {key.rstrip("?"): schema_of(each, components) for key, each in shape.items()}
            required = [key for key in shape if not key.endswith("?")]
            return {"type": "object", "properties": fields, "required": required}
        case list([item]):
            return {"type": "array", "items": schema_of(item, components)}
        case tuple():
            return {"anyOf": [schema_of(each, components) for each in shape]}
        case str() | bool():
            return {"type": "string" if isinstance(shape, str) else "boolean", "const": shape}
    schema = TypeAdapter[Any](shape).json_schema(ref_template=REFERENCE)
    components |= schema.pop("$defs", {})
    return schema
