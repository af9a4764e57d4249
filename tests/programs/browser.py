"""Real Chromium, driven by a test on another host.

For each line of input it makes the calls to Playwright's page that are in the file that it was
given, and prints what the page then shows.
"""

import json
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

LOOK = """() => ({
    text: document.body.innerText,
    html: document.documentElement.outerHTML,
    parts: Object.fromEntries(
        [...document.querySelectorAll("[id]")].map(it => [it.id, it.innerText])),
    elements: document.querySelectorAll("*").length,
    overflows: document.documentElement.scrollWidth > innerWidth,
})"""

chromium, calls, patience_seconds = sys.argv[1:]
with sync_playwright() as playwright:
    page = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"]).new_page()
    page.set_default_timeout(float(patience_seconds) * 1000)
    seen = {"requests": [], "faults": []}
    page.on("request", lambda request: seen["requests"].append([request.method, request.url]))
    page.on("pageerror", lambda error: seen["faults"].append(str(error)))
    page.on("console", lambda it: "Policy" in it.text and seen["faults"].append(it.text))
    for _ in sys.stdin:
        for method, *arguments in json.loads(Path(calls).read_text()):
            named = arguments.pop() if method in ("screenshot", "emulate_media") else {}
            getattr(page, method)(*arguments, **named)
        print(json.dumps(page.evaluate(LOOK) | seen | {"url": page.url}), flush=True)
