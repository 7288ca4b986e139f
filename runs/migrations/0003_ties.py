"""Give a job's runs, and the runs that wait for an approval, columns of their own."""

from typing import Any

from django.db import migrations, models


def fill(apps: Any, _: Any) -> None:
    runs, approvals = apps.get_model("runs", "Run").objects, apps.get_model("runs", "Approval").objects
    for run_id, key in runs.filter(idempotency_key__regex=r"^job_\w+:step_[0-9]+$").values_list(
        "id", "idempotency_key"
    ):
        runs.filter(id=run_id).update(job_id=key.partition(":")[0])
    for approval in approvals.exclude(lineage="").only("lineage"):
        approval.runs.set(runs.filter(id__in=approval.lineage.split()).values_list("id", flat=True))


class Migration(migrations.Migration):
    dependencies = [("runs", "0002_outcome")]

    operations = [
        migrations.AddField(
            model_name="approval",
            name="runs",
            field=models.ManyToManyField(
                help_text="The runs that wait with it.", related_name="approvals", to="runs.run"
            ),
        ),
        migrations.RunPython(fill),
        migrations.RemoveField(model_name="approval", name="lineage"),
    ]
