"""Django's settings. Those that a user sets are in `config.py`."""

from harness_site import home
from harness_site.config import config
from harness_site.engines import database_settings
from harness_site.plugins import plugin_apps

SECRET_KEY = home.secret("secret_key")
DEBUG = False
ALLOWED_HOSTS = ["*"]  # `guard.py` checks Host and Origin ahead of every route, Django's or not.
CSRF_TRUSTED_ORIGINS = [config.public_url] if config.public_url else []
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = SECURE_SSL_REDIRECT = config.public_url.startswith("https://")
if SECURE_SSL_REDIRECT:
    # `web.py` then treats a request as HTTPS unless the proxy says otherwise, so plain loopback is not redirected.
    CSRF_TRUSTED_ORIGINS += [f"http://{host}:{config.port}" for host in ("localhost", "127.0.0.1", "[::1]")]
    SECURE_HSTS_SECONDS = 365 * 86_400
# HSTS for subdomains, and preloading, would affect hosts that are not Harness's.
SILENCED_SYSTEM_CHECKS = ["security.W005", "security.W021"]
# Cookies ignore ports, so the usual names would clash with other Django sites on localhost.
SESSION_COOKIE_NAME = "harness_session"
CSRF_COOKIE_NAME = "harness_csrf"
DATA_UPLOAD_MAX_MEMORY_SIZE = config.max_body_bytes
ROOT_URLCONF = "harness_site.urls"
ASGI_APPLICATION = "harness_site.asgi.application"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
USE_I18N = False
TIME_ZONE = "UTC"

HARNESS_PLUGINS = plugin_apps()
HARNESS_APPS = ["harness_site", "conversations", "runs", "recipes", "mcp_gateway", *HARNESS_PLUGINS]
INSTALLED_APPS = [
    *HARNESS_APPS,
    "harness_site.ui.UnfoldConfig",
    "harness_site.ui.AdminConfig",  # `urls.py` loads the admin, so that commands start without it.
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
]

# Async functions that one process of an installation calls when it starts, and then at this interval.
HARNESS_PERIODIC_TASKS = {
    "runs.policy.approvals.approvals_expire": "second",
    "mcp_gateway.apps.configured.servers_refresh": "second",
    "recipes.schedules.schedules_fire": "second",
    "runs.services.retention.prune": "hour",
    "runs.workspace.sandbox.hooks.guard.finish_abandoned": "hour",
    "recipes.retention.prune": "hour",
}
if not config.is_scaled_out:
    HARNESS_PERIODIC_TASKS["recipes.files.files_watch"] = "second"

MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "harness_site.ui.content_security_policy",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

STATIC_URL = "/static/"
WHITENOISE_USE_FINDERS = True
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator", "OPTIONS": {"min_length": 12}},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
LOGIN_REDIRECT_URL = "admin:index"
UNFOLD = {
    "SITE_TITLE": "Harness",
    "SITE_HEADER": "Harness",
    "SITE_URL": None,
    "SITE_ICON": f"{STATIC_URL}harness/icon.svg",
    "SITE_FAVICONS": [{"rel": "icon", "href": f"{STATIC_URL}harness/icon.svg"}],
    "STYLES": [f"{STATIC_URL}harness/{name}.css" for name in ("theme", "parts", "pages")],
    "SCRIPTS": [f"{STATIC_URL}harness/admin.js"],
}

DATABASES = {"default": database_settings()}
if config.is_scaled_out:
    INSTALLED_APPS.append("procrastinate.contrib.django")

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["harness_site.rest.api.KeyAuthentication"],
    "DEFAULT_PERMISSION_CLASSES": [],  # Services check scopes, so that every interface applies the same rules.
    "DEFAULT_PARSER_CLASSES": [],
    "DEFAULT_RENDERER_CLASSES": ["harness_site.rest.api.JsonRenderer"],
    "DEFAULT_CONTENT_NEGOTIATION_CLASS": "harness_site.rest.api.AlwaysJson",
    "DEFAULT_SCHEMA_CLASS": "harness_site.rest.openapi.StructSchema",
    "EXCEPTION_HANDLER": "harness_site.rest.api.handle_exception",
    "UNAUTHENTICATED_USER": None,
}
SPECTACULAR_SETTINGS = {
    "TITLE": "Harness",
    "VERSION": "1",
    "OAS_VERSION": "3.1.0",
    "SCHEMA_PATH_PREFIX": "/v1",
    "POSTPROCESSING_HOOKS": [],  # The default enum-naming hook fails on msgspec's enums, which have no type.
}

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"()": "harness_site.logs.Formatter"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        "django": {"handlers": [], "level": "ERROR"},
        # Each logs a traceback a second while its server is down. Harness reports that itself, in a line.
        **{library: {"level": "CRITICAL"} for library in ("channels_redis", "procrastinate", "psycopg")},
        **{app: {"level": config.log_level} for app in HARNESS_APPS},
    },
}
