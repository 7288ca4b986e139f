"""Find what is wrong with a plan before any of it runs."""

import re

import msgspec

from harness_site.auth.caller import Caller
from harness_site.config import config
from harness_site.errors import HarnessError, Invalid, TooLarge
from harness_site.text import Json, shorten
from recipes import variables
from recipes.plans import Definition, Plan, Step
from recipes.steps import INTENT, failure, is_built_in, step_tool
from runs import gate
from runs.toolkit import registry
from runs.toolkit.names import tool_resolve
from runs.toolkit.tool import Call, Session, Tool

RECIPE_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
NAME_RULE = "up to 64 letters, digits, _ and -, a letter first"


def _shape_check(steps: list[Step]) -> None:
    if not steps:
        raise Invalid("A plan needs at least one step.", field="steps")
    if len(steps) > config.max_plan_steps:
        raise TooLarge(f"A plan may have {config.max_plan_steps} steps (HARNESS_MAX_PLAN_STEPS).", field="steps")
    for step in steps:
        if step.result_key and not variables.NAME.fullmatch(step.result_key):
            raise Invalid(f"The resultKey {shorten(step.result_key, 80)!r} must be {NAME_RULE}.", field="steps")


def definition_check(definition: Definition) -> None:
    """The checks that do not depend on running apps. An error's `field` detail names the invalid field."""
    if not RECIPE_NAME.fullmatch(definition.name):
        raise Invalid("A recipe's name is 1 to 64 letters, digits, _ and -.", field="name")
    if not all(trigger.strip() for trigger in definition.triggers):
        raise Invalid("A trigger is empty. Give it a word, or remove it.", field="triggers")
    for name in definition.params:
        if not variables.NAME.fullmatch(name):
            raise Invalid(f"The parameter {shorten(name, 80)!r} must be {NAME_RULE}.", field="params")
    _shape_check(definition.steps)


def params_used(steps: list[Step]) -> list[str]:
    """The variables that no earlier step gives a value."""
    needed: dict[str, None] = {}
    results = set()
    for step in steps:
        needed |= {name: None for name in variables.used(step.args) if name not in results}
        results.add(step.result_key)
    return list(needed)


async def _step_check(caller: Caller, plan: Plan, index: int, later: set[str]) -> Tool:
    """`later` names the variables that will get a value later."""
    step, tool = plan.steps[index], None
    try:
        tool = step_tool(await tool_resolve(caller, step.tool), plan)
        if index == len(plan.steps) - 1:
            _last_step_check(tool, step.args)
        if plan.is_literal:
            return tool  # The gate checks it before anything runs.
        gate.check(Call(caller, Session()), tool)
        used = variables.used(step.args)
        if unknown := [name for name in used if name not in later and name not in plan.params]:
            raise Invalid(
                f"${unknown[0]} has no value. Give it as a parameter, or make it an earlier step's resultKey. "
                "For a dollar sign, write $$.",
                code="unknown_variable",
                variable=unknown[0],
            )
        if later.isdisjoint(used):
            tool.parse(variables.substitute(step.args, plan.params))
        else:
            _fields_check(tool, step.args)
            known = {name: value for name, value in plan.params.items() if name not in later}
            variables.substitute(step.args, known, partly=True)  # A parameter may lack a field that the step uses.
        return tool
    except HarnessError as error:
        raise failure(error, plan, index, tool) from None


def _last_step_check(tool: Tool, args: Json) -> None:
    if tool is registry.get("bash") and args.get("run_in_background") in (True, "true"):
        raise Invalid(
            "A shell ends with its call or plan, so this one would be stopped at once. "
            "Leave run_in_background out, and give wh_call sync: false.",
            code="invalid_arguments",
        )


def _fields_check(tool: Tool, args: Json) -> None:
    if missing := [name for name in tool.schema.get("required", ()) if name not in args]:
        raise Invalid(f"{tool.name} needs the argument `{missing[0]}`.", code="invalid_arguments")
    is_closed = tool.schema.get("additionalProperties", not is_built_in(tool)) is False
    if is_closed:
        _names_check(tool, args)


def _names_check(tool: Tool, args: Json) -> None:
    if extra := [name for name in args if name not in tool.schema.get("properties", ())]:
        raise Invalid(f"{tool.name} has no argument `{shorten(extra[0], 80)}`.", code="invalid_arguments")


async def plan_check(*, caller: Caller, plan: Plan, start: int = 0) -> list[Tool]:
    """The tool of each step from `start` on. Raises at the first whose name, variables or arguments are wrong."""
    _shape_check(plan.steps)
    tools, results = [], set[str]()
    for index, step in enumerate(plan.steps):
        if index >= start:
            tools.append(await _step_check(caller, plan, index, results))
        results.add(step.result_key)
    return tools


def plan_bind(plan: Plan) -> list[Step]:
    """The steps with the parameters filled in. A plan of these steps needs no parameters."""
    if plan.is_literal:
        return [msgspec.structs.replace(step, args=variables.escape(step.args)) for step in plan.steps]
    steps, params = [], dict(plan.params)
    for step in plan.steps:
        steps.append(msgspec.structs.replace(step, args=variables.substitute(step.args, params, partly=True)))
        params.pop(step.result_key, None)
    return steps


async def definition_problems(*, caller: Caller, definition: Definition) -> dict[str, list[str]]:
    """By field, all that would stop the recipe from running now, if it were given only its declared parameters."""
    try:
        definition_check(definition)
    except HarnessError as error:
        return {error.details["field"]: [error.message]}
    plan = Plan(steps=definition.steps, params=definition.params, recipe=definition.name)
    problems, later = [], {INTENT, *(name for name, default in definition.params.items() if default is None)}
    for index, step in enumerate(plan.steps):
        try:
            tool = await _step_check(caller, plan, index, later)
            # A server would ignore a misspelt argument, unless its schema says what it does with others.
            if tool.fingerprint and tool.schema.get("properties") and "additionalProperties" not in tool.schema:
                _names_check(tool, step.args)
        except HarnessError as error:
            problems.append((error if "step" in error.details else failure(error, plan, index, None)).message)
        later.add(step.result_key)
    return {"steps": problems} if problems else {}
