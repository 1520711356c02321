"""MkDocs hooks: the front page is the README, and the API reference has every name in the record of the surface."""

import json
import re
from collections import defaultdict
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
RECORD = (ROOT / "tests" / "surface.txt").read_text()
MODULES = re.findall(r"^(\S+) is a module$", RECORD, re.MULTILINE)
ALIASES = dict(re.findall(r"^(\S+) = (\S+)$", RECORD, re.MULTILINE))
CONTENTS = defaultdict(list)  # of each module and class
for owner, name in re.findall(r"^(covary[\w.]*)\.(\w+)(?:\(.*)?$", RECORD, re.MULTILINE):
    CONTENTS[owner].append(name)
PAGES = [module for module in MODULES if module.count(".") < 2]


def _page(name):
    return ".".join(name.split(".")[:-1][:2])


def _entry(name, handler):
    found = handler.collect(name, handler.get_options({}))
    path = f"{name}.{found.name}" if found.is_module else name  # a function may hide the module of its own name
    if found.is_attribute:  # a public name for an internal class
        path = found.value.canonical_path
    members = handler.collect(path, handler.get_options({})).all_members
    described = [member for member in CONTENTS[name] if member in members and members[member].has_docstring]
    label = name.removeprefix(f"{_page(name)}.")
    options = {"heading": label, "toc_label": label, "members": described or False, "inherited_members": described}
    parts = [f"[](){{#{name}}}"] * (path != name) + [f"::: {path}\n    options: {json.dumps(options)}"]
    if bases := re.findall(rf"^{re.escape(name)} is a (\S+)$", RECORD, re.MULTILINE):
        parts.append(f"Derives from {', '.join(map(_link, bases))}.")
    if others := [f"`{member}`" for member in CONTENTS[name] if member not in described]:
        parts.append(f"Further members: {', '.join(others)}.")
    return "\n\n".join(parts)


def _link(name):
    return f"[`{name}`]({_page(name)}.md#{name})" if _page(name) else f"`{name}`"


def _reference(page, handler):
    names = [f"{module}.{name}" for module in MODULES for name in sorted(CONTENTS[module], key=str.lower)]
    parts = [f"# {page}", handler.collect(page, handler.get_options({})).docstring.value]
    parts += [_entry(name, handler) for name in names if _page(name) == page]
    rows = [f"| `{name}` | {_link(to)} |" for name, to in ALIASES.items() if _page(name) == page]
    if rows:
        parts += ["## Other names", "\n".join(["| Name | The same as |", "| --- | --- |", *rows])]
    return "\n\n".join(parts)


def on_config(config):
    config.nav[-1]["API reference"] += [{page: f"api/{page}.md"} for page in PAGES]


def on_files(files, config):
    handler = config.plugins["mkdocstrings"].get_handler("python")
    pages = {f"api/{page}.md": _reference(page, handler) for page in PAGES}
    pages["index.md"] = (ROOT / "README.md").read_text().replace("](docs/", "](")
    for path, text in pages.items():
        files.append(File.generated(config, path, content=text))


def on_page_markdown(markdown, **context):
    # The site holds no examples, so it names their paths.
    return re.sub(r"\[([^\]]*)\]\((?:\.\./)?(examples[^)]*)\)", _path_of_example, markdown)


def _path_of_example(link):
    label, path = link.groups()
    return f"`{path}`" if label.strip("`/") in path else f"{label} (`{path}`)"
