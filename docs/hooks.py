"""MkDocs hooks. They import lazily, because pytest collects this file without the docs extra."""

import html
import re

_FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
_DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


def on_config(config):
    """Fence the bare doctests of docstrings, which Markdown would read as quotations."""
    from markdown.extensions import Extension

    class Doctests(Extension):
        def extendMarkdown(self, md):
            md.preprocessors.register(self, "doctests", 40)

        def run(self, lines):
            text = "\n".join(lines)
            return (
                lines if "```" in text else _DOCTEST.sub("```pycon\n\\g<0>\n```", text).split("\n")
            )

    config.markdown_extensions.append(Doctests())


def on_page_content(content, **_):
    """Turn TeX into MathML, so that formulas need no script and no network."""
    from latex2mathml.converter import convert

    def typeset(match):
        display = "block" if match[1] == "div" else "inline"
        mathml = convert(html.unescape(match[2]), display=display)
        return mathml.replace("<mi>log</mi>", '<mo lspace="0.17em" rspace="0.17em">log</mo>')

    return _FORMULA.sub(typeset, content)
