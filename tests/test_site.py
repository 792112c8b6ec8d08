"""The manual builds into a site whose links hold, and that works from a disk with no network."""

import re
import subprocess
import sys
from urllib.parse import unquote

import pytest

from tests.browser import rendered
from tests.markdown import ROOT


def build(source, site):
    """As `make site` does."""
    options = ["--quiet", "--fail-on-warning", "--conf-dir", ROOT / "docs"]
    command = [sys.executable, "-m", "sphinx", *options, source, site]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    done = build(ROOT, site := tmp_path_factory.mktemp("site"))
    assert done.returncode == 0, done.stderr
    return site


def test_every_link_has_its_target_and_no_page_loads_from_the_network(site):
    pages = {page: page.read_text(encoding="utf-8") for page in site.rglob("*.html")}
    assert site / "index.html" in pages
    for page, text in pages.items():
        for tag, address in re.findall(r'<(\w+) [^>]*?\b(?:href|src)="([^"]*)"', text):
            if re.match(r"\w+:|//", address):
                assert tag == "a", (page, address)
                continue
            path, anchor = re.match(r"([^?#]*)[^#]*#?(.*)", unquote(address)).groups()
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page, address)
            assert not anchor or f'id="{anchor}"' in pages[target], (page, address)


def test_a_broken_link_or_anchor_fails_the_build(tmp_path):
    (tmp_path / "README.md").write_text("# Top\n\n[a](absent.md) [b](CHANGELOG.md#nowhere)\n")
    (tmp_path / "CHANGELOG.md").write_text("# Changes\n")
    done = build(tmp_path, tmp_path / "site")
    assert done.returncode != 0
    assert "absent" in done.stderr and "nowhere" in done.stderr


def test_search_works_from_the_disk(site, tmp_path):
    address = f"{(site / 'search.html').as_uri()}?q=HSDP"
    dom = rendered(address, tmp_path, "--virtual-time-budget=10000")
    results = re.search(r'id="search-results".*?</ul>', dom, re.S)[0]
    assert 'href="docs/parallelism.html' in results
