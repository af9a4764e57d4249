"""Debian's Chromium on one of the test's hosts."""

import json
import os
from pathlib import Path

from harness import environments
from harness.processes import PATIENCE_SECONDS, PROGRAMS

FONTS = "<fontconfig><dir>{}/usr/share/fonts</dir><cachedir>/run/fonts</cachedir></fontconfig>"


class Browser:
    def __init__(self, hosts, host):
        prefix, fonts = environments.install("chromium"), hosts.logs / "fonts.conf"
        fonts.write_text(FONTS.format(prefix))
        libraries = [*prefix.glob("**/lib/*-linux-gnu"), *prefix.glob("usr/lib/*/pulseaudio")]
        self._calls = hosts.logs / "calls.json"
        self._process = host.start(
            *(environments.python("playwright"), PROGRAMS / "browser.py"),
            *(prefix / "usr/lib/chromium/chromium", self._calls, PATIENCE_SECONDS / 2),
            LD_LIBRARY_PATH=os.pathsep.join(map(str, libraries)),
            FONTCONFIG_FILE=fonts,
        )

    def do(self, *calls):
        """Each call is a method of Playwright's page, and its arguments. Returns what is shown."""
        self._calls.write_text(json.dumps(calls))
        shown = json.loads(self._process.ask())
        assert shown["faults"] == []
        return shown

    def screenshot(self, name):
        """Only if SCREENSHOTS names a folder."""
        if folder := os.environ.get("SCREENSHOTS"):
            path = Path(folder, f"{name}.png").absolute()
            self.do(("screenshot", {"path": str(path), "full_page": True}))
