"""A plan's steps as a page shows them: the calls as they are made, and never a vault's value."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from harness_site.errors import HarnessError
from harness_site.text import Json
from harness_site.ui import markup
from harness_site.ui.markup import url_of
from recipes import variables
from recipes.models import Job
from recipes.plans import Outcome, Plan, Step
from recipes.steps import MASK, masked, secrets_in
from runs.admin.consent import without_vault_value
from runs.admin.patches import arguments_html
from runs.admin.transcript import IMAGE_TYPES

SHOWN_CHARACTERS = 20_000


class Shown(NamedTuple):
    step: Step
    arguments: Any
    outcome: Outcome | None


def step_row(step: Step, arguments: Any) -> Json:
    return {"tool": step.tool, "key": step.result_key, "arguments": arguments_html(step.tool, arguments)}


def calls_of(plan: Plan, outcomes: dict[int, Outcome]) -> Iterator[Json]:
    """Each step's arguments, with known values filled in. A future result is shown as its variable's name."""
    known = dict(plan.params)
    for number, step in enumerate(plan.steps, 1):
        arguments = step.args
        if not plan.is_literal:
            with suppress(HarnessError):  # A variable that has no such field, which is how the step failed.
                arguments = variables.unescape(variables.substitute(step.args, known, partly=True))
        yield arguments
        known.pop(step.result_key, None)
        if step.result_key and number in outcomes:
            known[step.result_key] = outcomes[number].value


def _outcomes(job: Job) -> dict[int, Outcome]:
    """By step, from 1. A job of 1.0.0 has only its last value, and the last under each resultKey."""
    progress, stored = job.progress, dict(job.step_outcomes.values_list("number", "outcome"))
    keyed = {step.result_key: number for number, step in enumerate(job.plan.steps[: progress.done], 1)}
    known = {number: Outcome(progress.results[key]) for key, number in keyed.items() if key in progress.results}
    return known | ({progress.done: Outcome(progress.value)} if progress.done else {}) | stored


def job_shown(job: Job) -> list[Shown]:
    """Also masks the values that a step which has not run yet would write to a vault."""
    job.results_load()
    outcomes = _outcomes(job)
    calls = list(calls_of(job.plan, outcomes))
    secrets = list(job.progress.secrets)
    for step, arguments in zip(job.plan.steps, calls, strict=True):
        secrets += secrets_in(without_vault_value(step.tool, arguments, MASK)[1])
    if (error := job.progress.error) and job.progress.done < len(calls):
        blocks = outcomes.get(job.progress.done + 1, Outcome()).blocks
        outcomes[job.progress.done + 1] = Outcome(error.get("body", ""), blocks)
    return [
        Shown(
            step,
            masked(without_vault_value(step.tool, arguments, MASK)[0], secrets),
            Outcome(masked(outcome.value, secrets), outcome.blocks) if (outcome := outcomes.get(number)) else None,
        )
        for number, (step, arguments) in enumerate(zip(job.plan.steps, calls, strict=True), 1)
    ]


def images_of(outcome: Outcome) -> list[Json]:
    return [block for block in outcome.blocks if block["type"] == "image" and block["mimeType"] in IMAGE_TYPES]


def job_state(job: Job) -> str:
    return "cancelled" if job.error_code == "cancelled" else job.status


def job_rows(job: Job) -> list[Json]:
    rows = []
    for number, (step, arguments, outcome) in enumerate(job_shown(job), 1):
        row = step_row(step, arguments)
        if number <= job.progress.done:
            row["state"] = "completed"
        elif number == job.progress.done + 1:
            row["state"] = "running" if job.status == Job.Status.PENDING else job_state(job)
        if outcome:
            text, url = markup.pretty(outcome.value), f"{url_of(job, 'result')}?step={number}"
            row |= {
                "result": text[:SHOWN_CHARACTERS],
                "whole_url": url if len(text) > SHOWN_CHARACTERS else "",
                "image_urls": [f"{url}&image={index}" for index in range(len(images_of(outcome)))],
            }
        rows.append(row)
    return rows
