"""What `DATABASE_URL` and `REDIS_URL` choose."""

from importlib.util import find_spec
from typing import Any

import environ

from harness_site import home
from harness_site.config import config
from harness_site.errors import Invalid

SQLITE_OPTIONS: dict[str, Any] = {
    # A deferred transaction that reads and then writes fails at once, whatever the timeout.
    "transaction_mode": "IMMEDIATE",
    "timeout": 20,
    "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL",
}
POSTGRESQL_OPTIONS: dict[str, Any] = {
    # Without these four, a call to a server that has vanished waits for many minutes.
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "tcp_user_timeout": 15_000,
    # Read committed, whatever the server's default: a read that follows a lock must see the latest commit.
    "isolation_level": 2,
}


def database_settings() -> dict[str, Any]:
    scheme = config.database_url.partition("://")[0]
    if scheme in ("postgres", "postgresql"):
        _extra_require("psycopg", *(("procrastinate", "channels_redis") if config.is_scaled_out else ()))
        database, options = environ.Env.db_url_config(config.database_url), POSTGRESQL_OPTIONS
    elif scheme == "sqlite" and not config.is_scaled_out:
        database, options = environ.Env.db_url_config(config.database_url), SQLITE_OPTIONS
    elif not scheme:
        database, options = {"ENGINE": "django.db.backends.sqlite3", "NAME": home.path("db.sqlite3")}, SQLITE_OPTIONS
    else:
        raise SystemExit("DATABASE_URL must be PostgreSQL's, like postgres://user:password@host/harness. Or unset it.")
    if config.is_scaled_out and not config.redis_url.startswith(("redis://", "rediss://", "unix://")):
        raise SystemExit("REDIS_URL must be like redis://host:6379.")
    return {
        **database,
        "OPTIONS": options | database.get("OPTIONS", {}),
        # The threads that reach the database are few and long-lived, so each keeps its connection.
        "CONN_MAX_AGE": None,
        "CONN_HEALTH_CHECKS": options is POSTGRESQL_OPTIONS,
    }


def _extra_require(*modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise SystemExit(
            f"DATABASE_URL is set, and {missing[0]} is not installed. Install Harness as '.[cluster]', "
            "or unset DATABASE_URL to use SQLite."
        )


def scale_out_require(what: str) -> None:
    given = {"DATABASE_URL": config.database_url, "REDIS_URL": config.redis_url}
    if missing := [name for name, value in given.items() if not value]:
        raise Invalid(
            f"{what} needs PostgreSQL and Redis: set {' and '.join(missing)}. "
            f"On one machine this does all the work: {home.command('serve')}"
        )
