"""The admin's form for a recipe."""

from typing import Any

from django import forms
from unfold import widgets

from harness_site.errors import HarnessError
from harness_site.ui.fields import JsonField, TextField, line_field
from recipes.files import definition_parse
from recipes.plans import Definition

EXAMPLE = '[\n  {"tool": "sql.query", "args": {"sql": "SELECT 1"}, "resultKey": "rows"},\n  …\n]'


class RecipeForm(forms.ModelForm):  # type: ignore[type-arg]
    description = TextField(rows=2, required=False, max_length=2000)
    words = TextField(
        rows=2,
        required=False,
        label="Triggers",
        help_text="One phrase per line. An intent that contains one runs this recipe.",
    )
    params = JsonField(
        rows=3,
        required=False,
        empty={},
        label="Parameters",
        example='{"branch": "main", "ticket": null}',
        help_text="Each one's default, or null if it must be given.",
    )
    steps = JsonField(rows=14, empty=[], example=EXAMPLE, help_text="In args, $name is a parameter or a resultKey.")
    workspace = line_field(help_text="A name or a path. Default: the caller's.")
    anyway = forms.BooleanField(
        required=False,
        label="Save anyway",
        help_text="Skip the check of its steps, as for an app that is not running now.",
        widget=widgets.UnfoldBooleanSwitchWidget,
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial["words"] = "\n".join(self.instance.triggers)

    def _part(self, name: str, value: Any) -> Any:
        """Parse one field alone, so that its error is shown beside it."""
        try:
            definition_parse({"name": "", "steps": [], name: value})
        except HarnessError as error:
            raise forms.ValidationError(error.message) from None
        return value

    def clean_words(self) -> Any:
        return self._part("triggers", list(filter(None, map(str.strip, self.cleaned_data["words"].split("\n")))))

    def clean_params(self) -> Any:
        return self._part("params", self.cleaned_data["params"])

    def clean_steps(self) -> Any:
        return self._part("steps", self.cleaned_data["steps"])

    def definition(self) -> Definition:
        typed = {"name": self.instance.name, "triggers": self.cleaned_data["words"], **self.cleaned_data}
        return definition_parse({name: typed[name] for name in Definition.__struct_fields__})
