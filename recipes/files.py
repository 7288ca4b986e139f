"""The default tenant's recipes, mirrored as files in `WEBHARNESS_HOME/recipes`."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from django.db.transaction import on_commit

from harness_site import home
from harness_site.auth.caller import DEFAULT_TENANT
from harness_site.config import config
from harness_site.db import bus, db_batch, lock_name, transaction
from harness_site.errors import HarnessError, Invalid, TooLarge, Unavailable
from harness_site.schemas import parser_for
from harness_site.text import clean, json_decode
from recipes.checks import definition_check
from recipes.models import Recipe
from recipes.plans import Definition

logger = logging.getLogger(__name__)

RECIPES_TOPIC = "recipes"
"""Published when any recipe has changed."""
FOLDER = config.webharness_home / "recipes"
IS_MIRRORED = not config.is_scaled_out
"""Scaled out, the machines do not share that folder."""

definition_parse = parser_for(Definition)

Listing = dict[str, tuple[int, ...]]
"""By file name, values that change when the file does."""

_seen: Listing | None = None
_problems: dict[str, str] = {}
_logged: set[str] = set()


@contextmanager
def recipes_locked(tenant: str) -> Iterator[None]:
    """A transaction in which no other transaction changes the tenant's recipes or their files."""
    with transaction():
        lock_name("recipes", tenant)
        yield


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def file_read(path: Path) -> tuple[Definition, str]:
    """The recipe in a file, and the file's digest. Its name defaults to the file's."""
    try:
        if path.stat().st_size > config.max_body_bytes:
            raise TooLarge(f"A recipe may have {config.max_body_bytes} bytes (HARNESS_MAX_BODY_BYTES).")
        data = path.read_bytes()
        # `json` detects the encoding and reports an error's line. `json_decode` then cleans the text and limits its
        # depth.
        fields = json_decode(json.dumps(json.loads(data)))
        definition = definition_parse({"name": path.stem} | fields if isinstance(fields, dict) else fields)
        definition_check(definition)
        return definition, _digest(data)
    except json.JSONDecodeError as error:
        problem = f", line {error.lineno}: not valid JSON. {error.msg}, at column {error.colno}."
    except (OSError, ValueError, RecursionError) as error:
        problem = f" cannot be read: {error}"
    except HarnessError as error:
        problem = f": {error.message}"
    raise Invalid(clean(f"{path}{problem}"), code="invalid_recipe")


def file_write(recipe: Recipe) -> None:
    """Call it in `recipes_locked`, which blocks `files_import` meanwhile."""
    if not IS_MIRRORED or recipe.tenant != DEFAULT_TENANT:
        return
    path = Path(recipe.file) if recipe.file_digest else FOLDER / f"{recipe.name}.json"
    fields = {name: value for name in Definition.__struct_fields__ if (value := getattr(recipe, name))}
    text = json.dumps(fields, indent=2, ensure_ascii=False) + "\n"
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        home.write_private(path.resolve(), text)
    except OSError as error:
        raise Unavailable(f"The recipe was not saved, since its file cannot be written: {error}") from None
    recipe.file, recipe.file_digest = str(path), _digest(text.encode())


def file_remove(recipe: Recipe) -> None:
    try:
        if recipe.file:
            Path(recipe.file).unlink(missing_ok=True)
    except OSError as error:
        raise Unavailable(f"The recipe was not deleted, since its file cannot be removed: {error}") from None


def _listing() -> Listing:
    found: Listing = {}
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError), os.scandir(FOLDER) as entries:
        for entry in entries:
            with suppress(OSError):
                if entry.name.lower().endswith(".json") and not entry.name.startswith(".") and entry.is_file():
                    stat = entry.stat()
                    found[entry.name] = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return found


def files_import() -> dict[str, str]:
    """Bring the rows up to date with the folder. Returns what is wrong with each bad file, by its lower-case stem."""
    if not IS_MIRRORED or (listing := _listing()) == _seen:
        return _problems
    rows, problems = Recipe.objects.filter(tenant=DEFAULT_TENANT), {}
    for recipe_id, file in rows.exclude(file_digest="").values_list("id", "file"):
        if not os.path.isfile(file):
            with recipes_locked(DEFAULT_TENANT):
                if not os.path.isfile(file):
                    rows.filter(id=recipe_id, file=file).update(enabled=False, file_digest="")
                    bus.publish(RECIPES_TOPIC)
    for path in (FOLDER / name for name in sorted(listing)):
        try:
            with recipes_locked(DEFAULT_TENANT):
                _import(path, rows.filter(name__iexact=path.stem).first() or Recipe())
        except HarnessError as error:
            problems[path.stem.lower()] = error.message
    on_commit(partial(_remember, listing, problems))
    return problems


def _remember(listing: Listing, problems: dict[str, str]) -> None:
    global _seen, _problems
    _seen, _problems = listing, problems


def _import(path: Path, recipe: Recipe) -> None:
    definition, digest = file_read(path)
    if definition.name.lower() != path.stem.lower():
        raise Invalid(clean(f"{path} holds the recipe {definition.name!r}. Change that name, or the file's."))
    other = Path(recipe.file)
    if recipe.file_digest and other.parent == FOLDER and not other.samefile(path):
        raise Invalid(f"{path} and {other} contain recipes with the same name. Rename or remove one.")
    if (recipe.file, recipe.file_digest) != (str(path), digest):
        recipe.enabled |= not recipe.file_digest
        recipe.definition, recipe.file, recipe.file_digest = definition, str(path), digest
        recipe.save()
        bus.publish(RECIPES_TOPIC)


async def files_watch() -> None:
    """A periodic task of the daemon. It logs each problem once."""
    problems = set((await db_batch(files_import)).values())
    for problem in problems - _logged:
        logger.warning("%s", problem)
    _logged.clear()
    _logged.update(problems)
