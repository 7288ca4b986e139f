from django import template

from harness_site import home
from harness_site.text import printable
from harness_site.ui import markup

register = template.Library()

for name in ("markdown", "pretty", "pill", "app_pill", "path", "moment", "usd", "quantity", "duration"):
    register.filter(name, getattr(markup, name))
register.filter("printable", printable)
register.filter("url", markup.url_of)
register.simple_tag(markup.icon)
register.simple_tag(home.command)
