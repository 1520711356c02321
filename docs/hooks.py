"""MkDocs hooks: the front page is the README, and the API reference has every public name."""

import inspect
import json
import re
import sys
from collections import defaultdict
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))

import surface  # noqa: E402


def _entry(name, value):
    main = surface.main_names()[value]
    if main != name:
        return f"`{name}` is [`{main}`]({_page(main)}.md#{main})."
    options = {"heading": name.split(".", 2)[-1], "toc_label": name.split(".", 2)[-1]}
    if inspect.isclass(value):
        options["members"] = surface.members(value)
    path = f"{value.__module__}.{value.__qualname__}"
    return f"[](){{#{name}}}\n\n::: {path}\n    options: {json.dumps(options)}"


def _page(name):
    parts = name.split(".")
    return ".".join(parts[:2]) if len(parts) > 2 else "covary"


def _reference():
    pages = defaultdict(list)
    for name, value in surface.names().items():
        if not inspect.ismodule(value):
            pages[_page(name)].append(_entry(name, value))
    for page, entries in sorted(pages.items()):
        about = inspect.getdoc(surface.names()[page])
        yield page, "\n\n".join([f"# {page}", about, *sorted(entries, key=lambda entry: entry[0] != "`")])


def on_config(config):
    config.nav[-1]["API reference"] += [{page: f"api/{page}.md"} for page, _ in _reference()]


def on_files(files, config):
    pages = {f"api/{page}.md": text for page, text in _reference()}
    pages["index.md"] = (ROOT / "README.md").read_text().replace("](docs/", "](")
    for path, text in pages.items():
        files.append(File.generated(config, path, content=text))


def on_page_markdown(markdown, **context):
    # The site holds no examples, so it names their paths.
    return re.sub(r"\[([^\]]*)\]\((?:\.\./)?(examples[^)]*)\)", _path_of_example, markdown)


def _path_of_example(link):
    label, path = link.groups()
    return f"`{path}`" if label.strip("`/") in path else f"{label} (`{path}`)"
