"""Sphinx's settings for `make site`, which builds the repository's Markdown as it stands.

The pages have no directives, so that they read well without it. The README becomes the front page,
and the sidebar is made from the groups of the contents.
"""

import posixpath
import re
from pathlib import Path

CONTENTS = Path(__file__).with_name("README.md")

project = html_title = "Regent"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", "docs/**.md"]
myst_heading_anchors = 6  # With the names that GitHub gives them.
smartquotes = False  # It would turn the dashes of an option into one.
html_theme = "furo"
html_show_copyright = html_copy_source = html_use_index = False


def _toctree(*lines):
    return "\n".join(["\n```{toctree}", ":hidden:", *lines, "```\n"])


def _add_sidebar(app, page, source):
    if page != root_doc:
        return
    source[0] += _toctree("", "docs/README")
    for group in CONTENTS.read_text(encoding="utf-8").split("\n## ")[1:]:
        rows = re.findall(r"^\| \[(.*?)\]\((.*?)\.md\)", group, re.MULTILINE)
        entries = [f"{title} <{posixpath.normpath(f'docs/{path}')}>" for title, path in rows]
        source[0] += _toctree(f":caption: {group.splitlines()[0]}", "", *entries)


def _add_index(app, error):
    """A web server looks for index.html."""
    if not error:
        (app.outdir / "index.html").write_bytes((app.outdir / f"{root_doc}.html").read_bytes())


def setup(app):
    app.connect("source-read", _add_sidebar)
    app.connect("build-finished", _add_index)
