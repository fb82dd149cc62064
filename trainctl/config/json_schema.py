"""The JSON Schema of a config, from the same annotations that type it, so that a new layer joins by itself."""

import inspect
from typing import Any

import msgspec

from trainctl.config.schema import Config
from trainctl.core.settings.annotations import Form, family_of, fields_of, forms_of, shorthand_key
from trainctl.core.settings.convert import to_plain
from trainctl.core.settings.scalars import NUMBER

Schema = dict[str, Any]
BOUND_KEYWORDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def config_schema() -> Schema:
    """Draft 7, which editors know best."""
    builder = _Builder()
    root = builder.mapping(Config)
    root["properties"]["extends"] = {"type": "string", "description": "A base config. Mappings merge; lists replace."}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "trainctl config",
        **root,
        "required": [],
        "if": {"required": ["extends"]},
        "else": {"required": root["required"]},
        "definitions": builder.definitions,
    }


class _Builder:
    def __init__(self) -> None:
        self.definitions: dict[str, Schema] = {}

    def value(self, annotation: Any) -> Schema:
        options = [option for form in forms_of(annotation) for option in self.options(form)]
        return options[0] if len(options) == 1 else {"anyOf": options}

    def options(self, form: Form) -> list[Schema]:
        match form.kind:
            case "literal":
                return [{"enum": [*form.arguments, *([None] if "null" in form.arguments else [])]}]
            case "int" | "float":
                bounds = {keyword: form.limits[name] for name, keyword in BOUND_KEYWORDS.items() if name in form.limits}
                number = {"type": "integer" if form.kind == "int" else "number", **bounds}
                # A YAML 1.1 reader takes 1e-3 for text.
                return [number, {"type": "string", "pattern": f"^(?=.*[eE]){NUMBER.pattern}$"}]
            case "str":
                return [{"type": "string" if form.limits.get("path") else ["string", "number", "boolean"]}]
            case "list" if form.is_open_list:
                item = self.value(form.arguments[0])
                items = {"type": "array", "items": item, "minItems": form.limits.get("min_length", 0)}
                return [items, {"allOf": [{"not": {"type": ["array", "object"]}}, item]}]
            case "list":
                count = len(form.arguments)
                items = {"type": "array", "items": [self.value(item) for item in form.arguments]}
                return [items | {"minItems": count, "maxItems": count}]
            case "mapping":
                return [{"type": "object", "additionalProperties": self.value(form.arguments[1])}]
            case "settings":
                return [self.reference(form.arguments[0])]
        return [{"none": {"type": "null"}, "bool": {"type": "boolean"}}.get(form.kind, {})]

    def reference(self, settings: Any) -> Schema:
        if settings.__name__ not in self.definitions:
            self.definitions[settings.__name__] = {}  # a block's layers refer back to it
            family = family_of(settings)
            schema = self.family(settings, family) if family else self.mapping(settings)
            if not family and (key := shorthand_key(settings)):
                schema = {"anyOf": [schema, schema["properties"][key]]}
            self.definitions[settings.__name__] = schema
        return {"$ref": f"#/definitions/{settings.__name__}"}

    def family(self, base: Any, choices: dict[str, Any]) -> Schema:
        """With if/then rather than anyOf, an editor completes and complains in terms of the chosen type alone."""
        cases = []
        for tag, choice in choices.items():
            schema = self.mapping(choice)
            schema["properties"]["type"] = {"const": tag}
            cases.append({"if": {"properties": {"type": {"const": tag}}, "required": ["type"]}, "then": schema})
        alone = [
            tag for tag, choice in choices.items() if not any(field.required for field in fields_of(choice).values())
        ]
        return {
            "description": _description(base),
            "if": {"type": "string"},
            "then": {"enum": alone},
            "else": {
                "type": "object",
                "properties": {"type": {"enum": list(choices)}},
                "required": ["type"] if _must_be_whole(base) else [],
                "allOf": cases,
            },
        }

    def mapping(self, settings: Any) -> Schema:
        properties = {}
        for key, field in fields_of(settings).items():
            properties[key] = self.value(field.type)
            if field.default not in (msgspec.NODEFAULT, None) and "$ref" not in properties[key]:
                properties[key]["default"] = to_plain(field.default)
        whole = settings is Config or _must_be_whole(settings)
        return {
            "description": _description(settings),
            "type": "object",
            "properties": properties,
            "required": [key for key, field in fields_of(settings).items() if field.required and whole],
            "additionalProperties": False,
        }


def _must_be_whole(settings: Any) -> bool:
    """A section may be partial, to be merged with a base's. Lists replace, so their items may not."""
    forms = [form for field in fields_of(Config).values() for form in forms_of(field.type)]
    return any(issubclass(settings, form.arguments[0]) for form in forms if form.kind == "list")


def _description(settings: Any) -> str:
    return inspect.cleandoc(settings.__doc__ or "").partition("\n\n")[0]
