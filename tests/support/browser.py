"""Headless Chromium, kept off the network."""

import os
import shutil
import subprocess
import tempfile

from support.servers import missing

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--hide-scrollbars",
]


def render(page, screenshot, size=(1120, 1600)):
    """Save a picture of the page, and return its DOM as the browser built it."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        missing("Chromium is not installed; run: sudo apt install chromium")
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        options = [f"--user-data-dir={profile}", f"--window-size={size[0]},{size[1]}"]
        outputs = [f"--screenshot={screenshot}", "--dump-dom"]
        command = [program, *_FLAGS, *as_root, *options, *outputs, page.as_uri()]
        return subprocess.run(command, capture_output=True, check=True, timeout=150).stdout.decode()
