"""1.0.0 had an open network by default, and stored "allow" whether or not a request had named it.

Its runs keep the network that they had. What they and its schedules start from now on gets the new default.
"""

from django.db import migrations

_WITHOUT_ALLOW = """REPLACE({0}, ',"network":"allow"}}', '}}')"""


class Migration(migrations.Migration):
    dependencies = [("runs", "0005_records")]

    operations = [
        migrations.RunSQL(
            [
                """UPDATE runs_run SET caller = '{"permissions":{"network":"allow"},' || SUBSTR(caller, 2)
                WHERE caller NOT LIKE '%"permissions":{%'""",
                f"""UPDATE runs_run SET request = {_WITHOUT_ALLOW.format("request")}
                WHERE request LIKE '%,"network":"allow"}}%'""",
                f"""UPDATE runs_schedule
                SET request = {_WITHOUT_ALLOW.format("request")}, caller = {_WITHOUT_ALLOW.format("caller")}""",
            ],
            migrations.RunSQL.noop,
        )
    ]
