"""The admin's form for an MCP server."""

import shlex
from typing import Any

from django import forms

from harness_site.ui.fields import TextField, line_field

HIDDEN = "••••••"


class SecretsField(TextField):
    """Names and values, one pair per line. Stored values are never sent to the browser."""

    def __init__(self, separator: str, example: str, **options: Any) -> None:
        attrs = {"class": "source", "placeholder": example, "spellcheck": "false"}
        super().__init__(rows=2, required=False, attrs=attrs, **options)
        self.separator = separator

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(f"{name}{self.separator}{HIDDEN}" for name in value) if isinstance(value, list) else value

    def clean(self, value: Any) -> dict[str, str]:
        pairs = [line.partition(self.separator.strip()) for line in super().clean(value).split("\n") if line.strip()]
        if not all(separator for _, separator, _ in pairs):
            raise forms.ValidationError(f"Write each line like {self.widget.attrs['placeholder']}")
        return {name.strip(): text.strip() for name, _, text in pairs}

    def has_changed(self, initial: Any, data: Any) -> bool:
        return super().has_changed(self.prepare_value(initial), data)


class ServerForm(forms.ModelForm):  # type: ignore[type-arg]
    address = line_field(
        required=True,
        label="Command or URL",
        example="npx -y @playwright/mcp, or https://example.com/mcp",
        help_text="A command runs outside the sandbox, as the daemon's user.",
    )
    cwd = line_field(label="Folder", help_text="Where a command starts. Default: the user's home.")
    variables = SecretsField("=", "NAME=value", help_text="For a command.")
    http_headers = SecretsField(": ", "Authorization: Bearer TOKEN", label="Headers", help_text="For a URL.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if (server := self.instance).pk:
            self.initial = {
                **self.initial,
                "address": server.url or server.shown,
                "variables": list(server.env),
                "http_headers": list(server.headers),
            }

    def clean_address(self) -> dict[str, Any]:
        if (address := self.cleaned_data["address"]).lower().startswith(("http://", "https://")):
            return {"url": address, "command": "", "args": []}
        try:
            command, *args = shlex.split(address)
        except ValueError as error:
            raise forms.ValidationError(f"{error}.") from None
        return {"url": "", "command": command, "args": args}

    def spec(self) -> dict[str, Any]:
        """As the service takes it. A value of None removes a variable or a header."""
        typed = self.cleaned_data

        def merged(stored: dict[str, str], lines: dict[str, str]) -> dict[str, str | None]:
            return dict.fromkeys(stored) | {
                name: stored.get(name) if text == HIDDEN else text for name, text in lines.items()
            }

        return {
            **{name: typed[name] for name in ("cwd", "sse", "timeout_seconds", "enabled", "shared")},
            **typed["address"],
            "tier": typed["tier"] or None,
            "env": merged(self.instance.env, typed["variables"]),
            "headers": merged(self.instance.headers, typed["http_headers"]),
        }
