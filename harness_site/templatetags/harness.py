from django import template

from harness_site import home
from harness_site.text import printable
from harness_site.ui import markup
from harness_site.ui.markdown import markdown

register = template.Library()

for name in ("pill", "app_pill", "folder_name", "path", "web_link", "moment", "usd", "quantity", "duration"):
    register.filter(name, getattr(markup, name))
register.filter("markdown", markdown)
register.filter("printable", printable)
register.filter("url", markup.url_of)
register.simple_tag(markup.icon)
register.simple_tag(home.command)
