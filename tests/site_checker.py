"""Find the faults in a built site: `python tests/site_checker.py _docs`."""

import argparse
import json
import re
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

VERBATIM = {"pre", "code", "script", "style", "math"}
PROSE_FAULTS = {
    "raw LaTeX": re.compile(r"\\[a-zA-Z]{2,}|\\[(\[]|\$[^\s$\d][^$]*\$|\$\$"),
    "raw Markdown": re.compile(r"\]\([\w./#]|```|^:::|\|\s*:?--|\*\*\w"),
}
DIRECTIVE = re.compile(r"^#\| *\w+", re.MULTILINE)
REMOTE_STYLE = re.compile(r"""(?:@import\s*|url\()["']?((?:https?:)?//[^"')]+)""")


class Page(HTMLParser):
    """What a page links to, what it loads, and what is wrong with its text."""

    def __init__(self, path):
        super().__init__()
        self.ids, self.links, self.loads, self.faults = set(), [], [], []
        self.open = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.ids.add(attrs.get("id"))
        if attrs.get("href"):
            (self.loads if tag == "link" else self.links).append(attrs["href"])
        if attrs.get("src"):
            self.loads.append(attrs["src"])
        if tag == "img" and not attrs.get("alt"):
            self.faults.append(f"no alt text: {attrs.get('src', '')[:60]}")
        if "cell-output-error" in (attrs.get("class") or ""):
            self.faults.append("stored traceback")
        if tag in VERBATIM:
            self.open.append(tag)

    def handle_endtag(self, tag):
        if self.open[-1:] == [tag]:
            self.open.pop()

    def handle_data(self, data):
        if "pre" in self.open and DIRECTIVE.search(data):
            self.faults.append(f"leaked directive: {data.strip()[:60]}")
        for name, pattern in () if self.open else PROSE_FAULTS.items():
            if pattern.search(data):
                self.faults.append(f"{name}: {data.strip()[:60]}")


def find_faults(site, is_partial=False):
    """One line per fault. A partial site may link to pages that were not rendered."""
    site = site.resolve()
    pages = {path: Page(path) for path in sorted(site.rglob("*.html"))}
    faults = [] if pages else [f"{site}: no pages"]
    for path, page in pages.items():
        found = list(page.faults)
        for address in page.links + page.loads:
            parts = urlsplit(address)
            if parts.scheme or parts.netloc:
                if parts.netloc and address in page.loads:
                    found.append(f"loads from another host: {address}")
                continue
            target = (path.parent / unquote(parts.path)).resolve() if parts.path else path
            target = target / "index.html" if target.is_dir() else target
            if not (target.is_relative_to(site) and target.exists()):
                if not (is_partial and target.suffix in (".html", ".ipynb")):
                    found.append(f"leads nowhere: {address}")
            elif target.suffix == ".ipynb":
                found.append(f"leads to a notebook and not its page: {address}")
            elif target in pages and unquote(parts.fragment) not in {"", *pages[target].ids}:
                found.append(f"no such anchor: {address}")
        faults += [f"{path.relative_to(site)}: {fault}" for fault in dict.fromkeys(found)]
    index = site / "search.json"
    for entry in json.loads(index.read_text(encoding="utf-8")) if index.exists() else ():
        name, _, anchor = entry["href"].partition("#")
        page = pages.get(site / name)
        is_rendered = page is not None and any(page.ids)  # a redirect has no ids
        if anchor not in {"", *page.ids} if is_rendered else not is_partial:
            faults.append(f"search.json: leads nowhere: {entry['href']}")
    for path in site.rglob("*.css"):
        for address in REMOTE_STYLE.findall(path.read_text(encoding="utf-8")):
            faults.append(f"{path.relative_to(site)}: loads from another host: {address}")
    return faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", type=Path)
    parser.add_argument("--partial", action="store_true", help="only some pages were rendered")
    options = parser.parse_args()
    if faults := find_faults(options.site, options.partial):
        raise SystemExit("\n".join(faults))
    print(f"Found no fault in {len(list(options.site.rglob('*.html')))} pages.")
