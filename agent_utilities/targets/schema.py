"""The JSON Schema of a graph file, for editors."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_ai import AgentSpec

from agent_utilities.targets.specs import GraphFile

_TEXT = {"type": "string"}
_QUOTED_OR_FROM_THE_ENVIRONMENT = {"type": "string", "pattern": r"^\s*[-+]?[\d.][\d._eE+-]*\s*$|\$\{"}
_QUOTED_TRUTH_OR_FROM_THE_ENVIRONMENT = {"type": "string", "pattern": r"^(true|false|yes|no|on|off)$|\$\{"}


class _OnlyData(GenerateJsonSchema):
    """A schema generator that describes as text whatever has no JSON Schema."""

    ignored_warning_kinds = {*GenerateJsonSchema.ignored_warning_kinds, "non-serializable-default"}  # noqa: RUF012

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
        return dict(_TEXT)


def graph_file_schema() -> dict[str, Any]:
    schema = GraphFile.model_json_schema(schema_generator=_OnlyData)
    agent = AgentSpec.model_json_schema_with_capabilities()
    definitions = schema["$defs"] = {**schema["$defs"], **agent["$defs"]}
    for name in ("AgentEntry", "AgentSpecialist"):
        properties = definitions[name]["properties"]
        properties.update(agent["properties"])
        _allow_text(properties["tools"], "items")
        _allow_text(properties, "tools")
    settings = definitions["ModelSettings"]
    settings["propertyNames"] = {"anyOf": [{"enum": list(settings["properties"])}, {"pattern": "^(?!max_)[a-z]+_"}]}
    _allow_text(definitions["StepSpec"]["properties"], "needs")
    disabled = {"type": "object", "properties": {"disabled": {"const": True}}, "required": ["disabled"]}
    definitions["McpServerSpec"] = {"anyOf": [definitions["McpServerSpec"], disabled]}
    gateway = definitions["Gateway"]["properties"]
    del gateway["transport"], gateway["resolver"]
    for name in ("read", "write", "approve", "ask"):
        _allow_text(gateway[name], "items")
    return {"$schema": GenerateJsonSchema.schema_dialect, **_loosened(schema)}


def _allow_text(holder: dict[str, Any], key: str) -> None:
    holder[key] = {"anyOf": [_TEXT, holder[key]]}


def _loosened(part: Any) -> Any:
    """Return a schema that accepts what the loader does.

    A number or a truth value can be quoted, and kinds of entry that the loader tells apart by a key can overlap.
    """
    if isinstance(part, list):
        return [_loosened(item) for item in part]
    if not isinstance(part, dict):
        return part
    part = {"anyOf" if key == "oneOf" else key: _loosened(item) for key, item in part.items()}
    if part.get("type") in ("integer", "number", "boolean"):
        text = _QUOTED_TRUTH_OR_FROM_THE_ENVIRONMENT if part["type"] == "boolean" else _QUOTED_OR_FROM_THE_ENVIRONMENT
        notes = {key: part.pop(key) for key in ("title", "description", "default") if key in part}
        return {**notes, "anyOf": [part, text]}
    return part
