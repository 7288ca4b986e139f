"""1.0.0 stored a superuser's schedule with every scope and no user, so it outlived the account.

The admin's log names the maker. Deleting a user deletes their entries, so a schedule that has none is paused.
"""

from typing import Any

from django.db import migrations

ADDITION = 1
NO_MAKER = "Paused by the upgrade: the user who made it was not found. If you resume it, it runs as the owner."


def name_makers(apps: Any, schema_editor: Any) -> None:
    added = apps.get_model("admin", "LogEntry").objects.filter(action_flag=ADDITION, content_type__model="schedule")
    makers = dict(added.values_list("object_id", "user_id"))
    schedules = apps.get_model("runs", "Schedule").objects
    for id, caller in list(schedules.values_list("id", "caller")):
        if caller["key"] == "home" and "admin" in caller["scopes"] and "user_id" not in caller:
            fields = (
                {"caller": caller | {"user_id": makers[id]}} if id in makers else {"next_at": None, "note": NO_MAKER}
            )
            schedules.filter(id=id).update(**fields)


class Migration(migrations.Migration):
    dependencies = [("runs", "0010_queues"), ("admin", "0003_logentry_add_action_flag_choices")]

    operations = [migrations.RunPython(name_makers, migrations.RunPython.noop)]
