"""A user's text as HTML that cannot run, load or hide anything."""

import re
from contextlib import suppress
from html import escape

from markdown_it import MarkdownIt
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

_LONGEST_RENDERED = 50_000
_INVISIBLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")
"""Control characters, and the two that would make a text read backwards."""


def visible(text: str) -> str:
    return _INVISIBLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def unescaped(edit: str, original: str) -> str:
    """An edit of `visible(original)`, with the original's control characters in place of their escapes."""
    for character in set(_INVISIBLE.findall(original)):
        if visible(character) not in original:
            edit = edit.replace(visible(character), character)
    return edit


def as_html(text: str) -> str:
    if len(text) > _LONGEST_RENDERED:
        return f'<p class="raw">{escape(visible(text))}</p>'
    return _MARKDOWN.render(visible(text))


def _highlighted(code: str, language: str, _: str) -> str:
    with suppress(ClassNotFound):
        return highlight(code, get_lexer_by_name(language), HtmlFormatter(nowrap=True))
    return ""


# A link stays as it was written, since whoever votes should see where it leads.
_MARKDOWN = MarkdownIt("js-default", {"breaks": True, "highlight": _highlighted}).disable(
    ["link", "image", "autolink", "reference", "lheading"]
)
