"""How long Chromium takes to open a long run, and the list of a full store.

    python benchmarks/console.py [--steps 10000] [--runs 100000]

The stores are those of web.py. Each figure runs from entering the address, in a browser with nothing cached,
to the frame that shows the rows. It is the slowest of three, and is set against a hundredth of the size.
"""

import argparse
import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright
from web import fill, served

OFFLINE = "--disable-background-networking --disable-component-update --disable-sync --disable-quic"
WHEN_SHOWN = """selector => new Promise(resolve => {
    const look = () => document.querySelector(selector)
        ? requestAnimationFrame(() => resolve(performance.now())) : requestAnimationFrame(look);
    look();
})"""


def opening(browser, address: str, selector: str) -> float:
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(address, wait_until="commit")
        return page.evaluate(WHEN_SHOWN, selector)


def measure(steps: int, runs: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "runs.db")
        run_id = asyncio.run(fill(path, steps, runs))
        screens = {
            "A run's first rows": (f"run?id={run_id}", "[role=treeitem]"),
            "All of its rows": (f"run?id={run_id}", "[aria-busy=false] [role=treeitem]"),
            "Runs": ("runs", "tbody tr"),
        }
        with served(path) as http, sync_playwright() as playwright:
            flags = [*OFFLINE.split(), "--no-first-run"]
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
            url = str(http.base_url).removesuffix("api/")
            opening(browser, url, ".nav")  # the browser's own start is not the console's
            return {
                name: max(opening(browser, f"{url}#/{screen}", selector) for _ in range(3))
                for name, (screen, selector) in screens.items()
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=100_000)
    sizes = parser.parse_args()
    if not shutil.which("chromium"):
        sys.exit("This needs chromium on PATH.")
    small = measure(max(1, sizes.steps // 100), max(2, sizes.runs // 100))
    full = measure(sizes.steps, sizes.runs)
    print(f"{sizes.steps:,} steps, {sizes.runs:,} runs. The target is under 1,000 ms.")
    for name, spent in full.items():
        print(f"{name:<20}{spent:7.0f} ms  {spent / small[name]:5.1f} times that at a hundredth")
    sys.exit(max(full.values()) >= 1000)


if __name__ == "__main__":
    main()
