"""What the admin and `wh_do` ask of recipes."""

import msgspec
import pytest

from harness_site.auth.caller import HOME_CALLER, owner
from harness_site.errors import Conflict, Forbidden
from recipes import services
from recipes.checks import definition_problems, plan_bind
from recipes.models import Job
from recipes.plans import Definition, Plan, Progress, Step
from tests.support.gateway import step

# Not the default tenant, so that no file is written.
OWNER = owner("team")


def definition(name="r", *steps, **fields):
    return msgspec.convert({"name": name, "steps": steps or [step("ls")], **fields}, Definition)


@pytest.mark.django_db
@pytest.mark.parametrize(
    ("intent", "name"),
    [("LOG this", "log"), ("open the catalog", None), ("logs", None), ("log: Index\n note", "index"), ("c++!", "c")],
)
def test_the_longest_trigger_of_whole_words_wins(intent, name):
    for recipe, triggers in {"log": ["log"], "index": ["note", "index note"], "c": ["C++"]}.items():
        services.recipe_save(caller=OWNER, definition=definition(recipe, triggers=triggers))
    assert getattr(services.recipe_matching(caller=OWNER, intent=intent), "name", None) == name


@pytest.mark.django_db
def test_a_shared_recipe_is_visible_to_every_tenant_and_only_an_admin_can_delete_it():
    services.recipe_save(caller=OWNER, definition=definition(), shared=True)
    assert services.recipe_get(caller=HOME_CALLER.replace(tenant="other"), name="r").tenant == "team"
    with pytest.raises(Forbidden):
        services.recipe_delete(caller=HOME_CALLER.replace(tenant="team"), name="r")


@pytest.mark.anyio
@pytest.mark.django_db(transaction=True)
async def test_every_bad_step_of_a_recipe_is_reported():
    steps = (step("canary.nope", "a"), step("ls", path="$b"), step("ls", path=3), step("ls", path="${a}/${intent}"))
    problems = await definition_problems(caller=OWNER, definition=definition("r", *steps))
    assert [message[:6] for message in problems["steps"]] == ["Step 1", "Step 2", "Step 3"]


@pytest.mark.anyio
async def test_an_invalid_name_is_reported_under_its_field():
    assert list(await definition_problems(caller=OWNER, definition=definition("a b"))) == ["name"]


def test_a_bound_plan_keeps_its_results_and_the_dollars_of_its_parameters():
    recipe = definition("r", step("a", "v", text="$intent"), step("b", id="${intent}!", vector="$v"))
    steps = plan_bind(services.recipe_plan(definition=recipe, params={"intent": "$v"}))
    assert [each.args for each in steps] == [{"text": "$$v"}, {"id": "$$v!", "vector": "$v"}]


def completed(plan, *secrets):
    about = {"tenant": OWNER.tenant, "key": OWNER.key, "caller": OWNER, "status": "completed"}
    return Job.objects.create(id="job_1", plan=plan, progress=Progress(secrets=secrets), **about).id


@pytest.mark.django_db
@pytest.mark.parametrize(
    ("plan", "value"),
    [
        (Plan.of_call("vault.write", {"key": "$k", "value": "hunter2"}), "$secret_1"),
        (Plan(steps=[Step(tool="vault.write", args={"key": "$$k", "value": "$p"})], params={"p": "hunter2"}), "$p"),
    ],
)
def test_a_recipe_made_from_a_job_asks_for_its_vault_value(plan, value):
    recipe = services.recipe_from_job(caller=OWNER, job_id=completed(plan, "hunter2"), name="saved")
    assert (recipe.steps[0]["args"], recipe.params) == ({"key": "$$k", "value": value}, {value[1:]: None})


@pytest.mark.django_db
def test_a_plan_that_contains_a_vault_value_is_not_saved():
    job_id = completed(Plan.of_call("notify.send", {"body": "It is hunter2."}), "hunter2")
    with pytest.raises(Conflict, match="vault value"):
        services.recipe_from_job(caller=OWNER, job_id=job_id, name="saved")
