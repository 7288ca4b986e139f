"""The form with which an MCP server asks a person (elicitation), for interfaces that take only text."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from harness_site.errors import Invalid
from harness_site.text import Json, json_text

SERVER_QUESTION = "harness.server_question"
"""The `tool` of an approval whose `arguments` are a server's elicitation, and whose `answer` is the filled form."""
NO_ANSWER = "No answer."
"""What the terminal stores when a person answers a run's question with an empty line."""

_TYPES = {"integer": int, "number": float}
_TYPE_NAMES = {int: "a whole number", float: "a number", str: "text"}
_LIMITS = {"minimum": "ge", "maximum": "le", "minLength": "min_length", "maxLength": "max_length"}
_BOOLEANS = {"yes": True, "no": False}


class Field(msgspec.Struct, frozen=True):
    name: str
    schema: Json
    required: bool

    @property
    def label(self) -> str:
        parts = (self.schema.get("title") or self.name, self.schema.get("description"))
        return ": ".join(str(part) for part in parts if part)

    @property
    def prompt(self) -> str:
        """The label, the name, and what an empty answer means."""
        notes = [self.name] if self.label != self.name else []
        if "default" in self.schema:
            default = self.schema["default"]
            labels = (label for label, value in self.choices.items() if value == default)
            notes.append(f"default: {next(labels, default)}")
        elif not self.required:
            notes.append("optional")
        return f"{self.label} [{', '.join(notes)}]" if notes else self.label

    @property
    def is_list(self) -> bool:
        """As text, its choices are separated by commas."""
        return self.schema.get("type") == "array"

    @property
    def choices(self) -> dict[str, Any]:
        """The allowed values by their labels. Empty if any value of its type will do."""
        if self.schema.get("type") == "boolean":
            return _BOOLEANS
        match self.schema.get("items") if self.is_list else self.schema:
            case {"enum": list(values), "enumNames": list(labels)}:
                return dict(zip(map(str, labels), values, strict=False))
            case {"enum": list(values)}:
                return {str(value): value for value in values}
            case {"oneOf": list(options)} | {"anyOf": list(options)}:
                titled = (option for option in options if isinstance(option, dict) and "const" in option)
                return {str(option.get("title", option["const"])): option["const"] for option in titled}
        return {}

    def problem_with(self, answer: str) -> str:
        """Empty if the field accepts the answer."""
        try:
            self.content({self.name: answer})
        except Invalid as error:
            return error.message
        return ""

    def content(self, answers: Mapping[str, Any]) -> Json:
        """This field's part of the filled form. An empty answer takes the default."""
        if answers.get(self.name) not in (None, ""):
            return {self.name: self._value(answers[self.name])}
        if "default" in self.schema and (self.required or self.name in answers):
            return {self.name: self.schema["default"]}
        if self.required:
            raise Invalid(f"The field {self.name} needs an answer ({self.label}).", code="invalid_answer")
        return {}

    def _value(self, answer: Any) -> Any:
        if not self.is_list:
            return self._single(answer)
        if isinstance(answer, str):
            answer = [answer] if answer in self.choices else [part.strip() for part in answer.split(",")]
        return [self._single(item) for item in (answer if isinstance(answer, list) else [answer])]

    def _single(self, answer: Any) -> Any:
        if choices := self.choices:
            if answer in choices.values():
                return answer
            spellings = {json_text(value): value for value in choices.values()} | choices
            for spelling, value in spellings.items():
                if spelling.casefold() == str(answer).strip().casefold():
                    return value
            raise Invalid(f"{self.name} must be one of: {', '.join(choices)}.", code="invalid_answer")
        kind: Any = _TYPES.get(str(self.schema.get("type")), str)
        limits = {ours: self.schema[theirs] for theirs, ours in _LIMITS.items() if theirs in self.schema}
        try:
            try:
                return msgspec.convert(answer, Annotated[kind, msgspec.Meta(**limits)], strict=False)
            except TypeError:  # The limits do not apply to this type, so the server must check them.
                return msgspec.convert(answer, kind, strict=False)
        except msgspec.ValidationError:
            stated = "".join(f", {name} {self.schema[name]}" for name in _LIMITS if name in self.schema)
            raise Invalid(f"{self.name} must be {_TYPE_NAMES[kind]}{stated}.", code="invalid_answer") from None


def form_fields(form: Json) -> list[Field]:
    """The fields in an elicitation's parameters. A confirmation or a URL to visit has none."""
    schema = form.get("requestedSchema", {})
    fields, required = schema.get("properties", {}), schema.get("required", ())
    return [Field(name, field, name in required) for name, field in fields.items()]


def form_content(form: Json, answers: Mapping[str, Any]) -> Json:
    """The answers with the types that the server asked for."""
    fields = {field.name: field for field in form_fields(form)}
    if unknown := answers.keys() - fields.keys():
        known = ", ".join(fields) or "none"
        raise Invalid(f"There is no field {min(unknown)!r}. The fields are: {known}.", code="invalid_answer")
    return {name: value for field in fields.values() for name, value in field.content(answers).items()}
