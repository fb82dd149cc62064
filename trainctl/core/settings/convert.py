"""Plain Python values, or scalars as YAML wrote them, to typed settings and back."""

import numbers
import operator
import os
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import msgspec

from trainctl.core.errors import ConfigError
from trainctl.core.settings.annotations import BOUNDS, Form, family_of, fields_of, forms_of, shorthand_key
from trainctl.core.settings.base import Choice
from trainctl.core.settings.paths import readable, resolve_path
from trainctl.core.settings.scalars import TRUTHS, Scalar, parse_number
from trainctl.core.settings.suggestions import punctuation_advice, same_word, suggest, suggest_choice
from trainctl.core.wording import counted, either, noun_for, quoted

Key = tuple[str | int, ...]
FLOAT32_MAX = 3.4e38


class SettingError(ConfigError):
    """Its message starts with the key; `problem` is the rest."""

    def __init__(self, problem: str, key: Key) -> None:
        self.problem = problem.strip()
        super().__init__(f"{dotted(key)}: {self.problem}" if key else self.problem, key)


def dotted(key: Key) -> str:
    return ".".join(str(part)[:80] for part in key)


def convert(value: Any, annotation: Any, key: Key = ()) -> Any:
    """`value` as the type that `annotation` names, or a ConfigError whose key starts with `key`."""
    return _Converter(annotation).convert(value, annotation, key)


def to_plain(settings: Any) -> Any:
    """The inverse of `convert`: dicts, lists and scalars, fit for JSON. Optional keys that are unset are left out."""
    if isinstance(settings, msgspec.Struct):
        plain = {"type": settings.type_name} if isinstance(settings, Choice) else {}
        for key, field in fields_of(type(settings)).items():
            value = getattr(settings, field.name)
            if value is not None or field.default is not None:
                plain[key] = to_plain(value)
        return plain
    if isinstance(settings, Mapping):
        return {key: to_plain(value) for key, value in settings.items()}
    if isinstance(settings, tuple | list):
        return [to_plain(value) for value in settings]
    return settings.text if isinstance(settings, Scalar) else settings


class _Converter:
    def __init__(self, root: Any) -> None:
        self.root = root  # searched for the right home of a misplaced key

    def convert(self, value: Any, annotation: Any, key: Key) -> Any:
        return self.value(value, forms_of(annotation), key)

    def value(self, value: Any, forms: list[Form], key: Key) -> Any:
        if forms[0].kind == "any":
            return to_plain(value)
        if isinstance(value, msgspec.Struct):
            # Through the same checks as a mapping, since msgspec's constructors check no types or ranges.
            if any(form.kind == "settings" and isinstance(value, form.arguments[0]) for form in forms):
                return self.settings(to_plain(value), type(value), key)
        elif isinstance(value, Mapping):
            for form in forms:
                if form.kind == "settings":
                    return self.settings(value, form.arguments[0], key)
                if form.kind == "mapping":
                    return self.mapping(value, form, key)
        elif isinstance(value, list | tuple):
            for form in forms:
                if form.kind == "list" and (form.is_open_list or len(form.arguments) == len(value)):
                    return self.items(value, form, key)
        else:
            return self.scalar(value, forms, key)
        raise _mismatch(value, forms, key)

    def scalar(self, value: Any, forms: list[Form], key: Key) -> Any:
        by_kind = {form.kind: form for form in reversed(forms)}
        literals = {str(word).lower(): word for form in forms if form.kind == "literal" for word in form.arguments}
        written = isinstance(value, Scalar)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        text = value.text if written else value if isinstance(value, str) else None

        if value is None or (written and value.is_null):
            empty = written and value.is_empty
            if empty and "str" in by_kind and not by_kind["str"].limits.get("path"):  # as `comment: #` is
                raise SettingError(
                    "has no value. Put a character such as # or , in quotes, or write null to unset it.", key
                )
            if "null" in literals:  # grad_req: here null is a value, not the lack of one
                if not empty:
                    return "null"
            elif "none" in by_kind:
                return None
            elif "none" in literals:
                return literals["none"]
            elif by_kind.keys() <= {"list", "mapping", "settings"} and (empty or not _takes_text(forms)):
                return self.value([] if "list" in by_kind else {}, forms, key)  # a section left empty
            if empty or not written:
                raise SettingError(f"has no value. Write {_expected(forms)}.", key)
        if (spelled := str(value) if text is None else text).strip().lower() in literals:
            return literals[spelled.strip().lower()]

        text_form = by_kind.get("str")
        stays_text = text_form and not text_form.limits.get("path") and (value.quoted if written else text is not None)
        if not stays_text:
            truth = value if isinstance(value, bool) else TRUTHS.get((text or "").strip().lower())
            if "bool" in by_kind and truth is not None:
                return truth
            number = _as_number(value) if text is None else parse_number(text)
            if isinstance(number, float) and number.is_integer() and "float" not in by_kind:
                number = int(number)  # 1e3, or a spreadsheet's 10.0
            if isinstance(number, int) and "int" in by_kind:
                return _within(number, by_kind["int"], key)
            if number is not None and "float" in by_kind:
                if not abs(number) <= FLOAT32_MAX:
                    raise SettingError(f"must be a finite number within float32's range, not {quoted(spelled)}.", key)
                return float(_within(number, by_kind["float"], key))
        if text_form and (text is not None or isinstance(value, numbers.Real)):
            return _text(spelled, text_form, value.folder if written else "", key)
        if spelled.lower() == "none" and "none" in by_kind and "null" not in literals and not _takes_text(forms):
            return None
        for form in forms:
            if text is not None and form.kind == "settings" and (name := shorthand_key(form.arguments[0])):
                return self.settings({name: value}, form.arguments[0], key)
        for form in forms:
            if form.is_open_list and not (literals and text is not None and parse_number(text) is None):
                return self.items([value], form, key)  # `metrics: accuracy` for a list of one
        raise _mismatch(value, forms, key)

    def items(self, values: list[Any] | tuple[Any, ...], form: Form, key: Key) -> Any:
        _check_length(len(values), form, "item", key)
        annotations = form.arguments[:1] * len(values) if form.is_open_list else form.arguments
        items = [self.convert(value, annotations[index], (*key, index)) for index, value in enumerate(values)]
        return items if form.limits.get("mutable") else tuple(items)

    def mapping(self, values: Mapping[Any, Any], form: Form, key: Key) -> dict[Any, Any]:
        names, annotation = form.arguments
        return {
            self.convert(name, names, (*key, str(name))): self.convert(value, annotation, (*key, str(name)))
            for name, value in values.items()
        }

    def settings(self, values: Mapping[Any, Any], settings: Any, key: Key) -> Any:
        given = {str(name): value for name, value in values.items()}
        family = family_of(settings)
        if family:
            settings = _chosen_type(given, settings, family, key)
            del given["type"]
        fields = fields_of(settings)
        for name in given:
            if name not in fields:
                raise SettingError(self.unknown_key(name, settings, family), (*key, name))
        arguments = {}
        for name, value in given.items():
            arguments[fields[name].name] = self.convert(value, fields[name].type, (*key, name))
        unreplaced = [name for name, other in getattr(settings, "required_unless", ()) if other not in given]
        missing = [name for name, own in fields.items() if (own.required or name in unreplaced) and name not in given]
        if missing:
            owner = f"{settings.__struct_config__.tag} " if family else "" if key else "the config "
            examples = [f"`{name}: {text}`" for name, text in getattr(settings, "examples", ()) if name in missing]
            advice = f"Add, for instance, {', '.join(examples)}." * bool(examples)
            raise SettingError(f"{owner}needs the {noun_for(len(missing), 'key')} {', '.join(missing)}. {advice}", key)
        try:
            return settings(**arguments)
        except ConfigError as error:
            raise SettingError(getattr(error, "problem", str(error)), (*key, *error.key)) from None

    def unknown_key(self, name: str, settings: Any, family: dict[str, Any]) -> str:
        known = [*fields_of(settings), *getattr(settings, "other_keys", ())]
        owners = [tag for tag, choice in family.items() if name in fields_of(choice)]
        if parse_number(name) is not None:
            advice = "A comma ends a value here: write numbers with a decimal point, and lists in [brackets]."
        elif same_word(name, known):
            advice = suggest(name, known)
        elif owners:
            advice = f"It belongs to {either(owners)}, not to {settings.__struct_config__.tag}."
        else:
            advice = punctuation_advice(name) or self.other_home(name, settings) or suggest(name, known)
        return f"unknown key {quoted(name)}. {advice or 'The keys here are ' + ', '.join(known) + '.'}"

    def other_home(self, name: str, here: Any) -> str:
        """Where the key is valid: at the top level, or in one of its sections."""
        for root in _settings_classes(self.root):
            if root is not here and name in fields_of(root):
                return "It belongs at the top level: check its indentation."
            homes = [
                (found != name, f"{section}.{found}")
                for section, field in fields_of(root).items()
                for settings in _settings_classes(field.type)
                if settings is not here and (found := same_word(name, fields_of(settings)))
            ]
            if homes:
                return f"Did you mean '{min(homes, key=lambda home: home[0])[1]}'?"
        return ""


def _settings_classes(annotation: Any) -> list[Any]:
    bases = [form.arguments[0] for form in forms_of(annotation) if form.kind == "settings"]
    return [choice for base in bases for choice in family_of(base).values() or [base]]


def _takes_text(forms: list[Form]) -> bool:
    """Whether a lone word could be an item of the list that these forms allow."""
    return any(item.kind == "str" for form in forms if form.is_open_list for item in forms_of(form.arguments[0]))


def _chosen_type(given: dict[str, Any], base: Any, family: dict[str, Any], key: Key) -> Any:
    choices = f"The types are {', '.join(family)}."
    if "type" not in given:
        first = next(iter(given), "")
        if name := same_word(first, family):
            choices = f"Write {{type: {name}, ...}}."
        advice = next(filter(None, map(punctuation_advice, given)), choices)
        typo = next((name for name in given if name != "name" and suggest(name, ["type"]).startswith("Did")), None)
        if typo and advice is choices:
            raise SettingError(f"unknown key {quoted(typo)}. Did you mean 'type'?", (*key, typo))
        raise SettingError(f"needs the key type. {advice}", key)
    word = given["type"].text if isinstance(given["type"], Scalar) else given["type"]
    if not isinstance(word, str):
        raise SettingError(f"must be a name, not {_shown(word)}. {choices}", (*key, "type"))
    if chosen := family.get(tag := word.strip().lower()) or family_of(base, offered_only=False).get(tag):
        return chosen
    advice = punctuation_advice(word) or suggest_choice(word, family) or f"trainctl does not support it. {choices}"
    raise SettingError(f"unknown type {quoted(word)}. {advice}", (*key, "type"))


def _as_number(value: Any) -> int | float | None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _within(number: int | float, form: Form, key: Key) -> int | float:
    for name, words in BOUNDS.items():
        if name in form.limits and not getattr(operator, name)(number, form.limits[name]):
            raise SettingError(f"must be {words} {form.limits[name]}, not {quoted(number)}.", key)
    return number


def _text(text: str, form: Form, folder: str, key: Key) -> str:
    _check_length(len(text), form, "character", key)
    if "pattern" in form.limits and not re.search(form.limits["pattern"], text):
        rule = form.limits.get("description", f"It must match {form.limits['pattern']}")
        raise SettingError(f"{quoted(text)} is not allowed. {rule}", key)
    if not form.limits.get("path"):
        return unicodedata.normalize("NFC", readable(text))  # one name, however the editor stored its accents
    if not text or "\0" in text:
        raise SettingError(f"must be a path, not {quoted(text)}.", key)
    path = resolve_path(text, folder)
    is_name = form.limits.get("or_name") and not text.startswith((".", "~")) and not os.path.isabs(text)
    return text if is_name and not os.path.isdir(path) else path


def _check_length(length: int, form: Form, unit: str, key: Key) -> None:
    for name, words, holds in (("min_length", "at least", operator.ge), ("max_length", "at most", operator.le)):
        if name in form.limits and not holds(length, limit := form.limits[name]):
            raise SettingError(f"must have {words} {counted(limit, unit)}, not {length}.", key)


def _expected(forms: list[Form]) -> str:
    words = [
        word
        for form in forms
        if form.kind != "none"
        for word in (map(str, form.arguments) if form.kind == "literal" else [str(form)])
    ]
    return either(list(dict.fromkeys(words)))


def _shown(value: Any) -> str:
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list | tuple):
        return f"a list of {len(value)}"
    return quoted(value.text if isinstance(value, Scalar) else value)


def _mismatch(value: Any, forms: list[Form], key: Key) -> SettingError:
    text = value.text if isinstance(value, Scalar) else value
    advice = ""
    if isinstance(text, str):
        words = [str(word) for form in forms if form.kind == "literal" for word in form.arguments]
        advice = punctuation_advice(text) or suggest_choice(text, words)
    elif isinstance(value, Mapping) and any(form.is_open_list for form in forms):
        advice = 'Start each item with "- ".'
    return SettingError(f"must be {_expected(forms)}, not {_shown(value)}. {advice}", key)
