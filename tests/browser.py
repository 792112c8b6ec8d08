"""Open a local page in headless Chromium."""

import os
import shutil
import subprocess

import pytest


def rendered(address, profile, *options):
    """The page's HTML after its scripts have run. Without a browser, the test is skipped."""
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=1200,900 --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = [browser, *flags.split(), *options, f"--user-data-dir={profile}", address]
    return subprocess.run(command, capture_output=True, check=True, timeout=90).stdout.decode()
