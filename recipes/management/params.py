"""`--param`, for each command that takes a recipe."""

from harness_site.errors import Invalid
from harness_site.text import Json, clean, json_decode
from recipes import services


def params_parse(assignments: list[str], defaults: Json) -> Json:
    params = {}
    for assignment in assignments:
        name, is_set, text = clean(assignment).partition("=")
        if not is_set:
            raise Invalid(f"--param takes NAME=VALUE, and {assignment!r} has no =.")
        if name.endswith(":"):
            params[name.removesuffix(":")] = json_decode(text)
        else:
            params[name] = services.recipe_param_parse(name, text, default=defaults.get(name))
    return params
