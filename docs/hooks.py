"""MkDocs hooks: the front page is the README, and the API reference has every name in the record of the surface."""

import html
import json
import re
import textwrap
from collections import defaultdict
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.structure.files import File

from covary.compat.paths import ADDED_NAMES, MOVED

ROOT = Path(__file__).parent.parent
FROM_ROOT = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md", "CHANGELOG.md": "changelog.md"}
RECORD = (ROOT / "tests" / "surface.txt").read_text()
MODULES = re.findall(r"^(\S+) is a module$", RECORD, re.MULTILINE)
ALIASES = dict(re.findall(r"^(\S+) = (\S+)$", RECORD, re.MULTILINE))
CONTENTS = defaultdict(list)  # of each module and class
for owner, name in re.findall(r"^(covary[\w.]*)\.(\w+)(?:\(.*)?$", RECORD, re.MULTILINE):
    CONTENTS[owner].append(name)
SIGNATURES = dict(re.findall(r"^(covary[\w.]*)(\(.*\))$", RECORD, re.MULTILINE))
PAGES = [module for module in MODULES if module.count(".") < 2]
AS_IN_TEX = {  # where the converter's MathML would look otherwise
    r"<mi>&#x0007E;</mi>": "<mo>&sim;</mo>",
    r"<m[io]>([A-Za-z]{2,})</m[io]>": r'<mo lspace="0.12em" rspace="0.12em">\1</mo>',  # a function's name
    r'<mo(?: stretchy="false")?>(&#x0007C;|&#x0002F;|&#x02016;)</mo>': r"<mi>\1</mi>",  # bars and slashes get no space
    r"(>(?:&#x00028;|&#x0003D;)</mo>)<mo>&#x02212;": r'\1<mo form="prefix">&#x02212;',  # a sign after ( or =
    r"<msup>(<mi>[^<]*</mi>)(<mi>&#x02032;</mi>)</msup>": r"<mrow>\1\2</mrow>",  # a prime is raised already
}


def _page(name):
    return ".".join(name.split(".")[:-1][:2])


def _source(name):
    """Where the source has a name, which differs for those that covary's import finder serves."""
    module, _, last = name.rpartition(".")
    return MOVED.get(name) or f"{ADDED_NAMES.get(module, {}).get(last) or MOVED.get(module, module)}.{last}".lstrip(".")


def _entry(name, handler):
    path = _source(name)
    found = handler.collect(path, handler.get_options({}))
    path = f"{path}.{found.name}" if found.is_module else path  # a function may hide the module of its own name
    if found.is_attribute:  # a public name for an internal class
        path = found.value.canonical_path
    found = handler.collect(path, handler.get_options({}))
    members = found.all_members
    described = [member for member in CONTENTS[name] if member in members and members[member].has_docstring]
    # The heading and the signature are the record's, because the source's may have an internal name.
    parts = [f"[](){{#{found.canonical_path}}}"] * (found.canonical_path != name)
    parts.append(f"## `{name.removeprefix(f'{_page(name)}.')}` {{#{name}}}")
    if name in SIGNATURES and not name.startswith("covary.errors."):
        parts.append(f"```python\n{textwrap.fill(_call(name), 84, subsequent_indent='    ')}\n```")
    if bases := re.findall(rf"^{re.escape(name)} is a (\S+)$", RECORD, re.MULTILINE):
        parts.append(f"Derives from {', '.join(map(_link, bases))}.")
    options = {"members": described or False, "inherited_members": described}
    parts.append(f"::: {path}\n    options: {json.dumps(options)}")
    if name.startswith("covary.settings.") and (default := str(found.keywords.get("default"))) != "None":
        parts.append(f"By default `{default}`{', for float32, float64 and half precision' * default.startswith('(')}.")
    if others := [f"`{_call(f'{name}.{member}')}`" for member in CONTENTS[name] if member not in described]:
        label = f"Further members of `{name.split('.')[-1]}`" if described else "Members"
        parts.append(f"{label}: {', '.join(others)}.")
    return "\n\n".join(parts)


def _call(name):
    return name.split(".")[-1] + SIGNATURES.get(name, "")


def _link(name):
    return f"[`{name}`]({_page(name)}.md#{name})" if _page(name) else f"`{name}`"


def _underscores_last(name):
    return name.startswith("_"), name.lower()


def _reference(page, handler):
    names = [f"{module}.{name}" for module in MODULES for name in sorted(CONTENTS[module], key=_underscores_last)]
    parts = [f"# {page}", f"::: {_source(page)}\n    options: {{members: false}}"]
    names = [name for name in names if _page(name) == page]
    bare = [name for name in names if _source(name).startswith("covary.compat.settings.")]
    parts += [_entry(name, handler) for name in names if name not in bare]
    if bare:
        parts += ["## Without effect", "\n".join(f"- `{_call(name)}`" for name in bare)]
    rows = [f"| `{name}` | {_link(to)} |" for name, to in ALIASES.items() if _page(name) == page]
    if rows:
        parts += ["## Other names", "\n".join(["| Name | The same as |", "| --- | --- |", *rows])]
    return "\n\n".join(parts)


def on_config(config):
    (reference,) = (section["Reference"] for section in config.nav if "Reference" in section)
    reference[-1]["API"] += [{page: f"api/{page}.md"} for page in PAGES]


def on_files(files, config):
    handler = config.plugins["mkdocstrings"].get_handler("python")
    pages = {f"api/{page}.md": _reference(page, handler) for page in PAGES}
    pages |= {page: (ROOT / name).read_text().replace("](docs/", "](") for name, page in FROM_ROOT.items()}
    for path, text in pages.items():
        files.append(File.generated(config, path, content=text))


def on_nav(nav, **context):
    # MkDocs looks for the front page outside the sections only. Without it, the logo would link to the folder.
    nav.homepage = nav.pages[0]


def on_page_markdown(markdown, **context):
    # Links are written for the repository. The site has a page for each tutorial, and names the paths of other files.
    for name, page in FROM_ROOT.items():
        markdown = re.sub(rf"\]\((?:\.\./)?{re.escape(name)}", f"]({page}", markdown)
    markdown = re.sub(r"\]\((?:\.\./)?examples/tutorials(/|/README\.md)?\)", "](tutorials/index.md)", markdown)
    markdown = re.sub(r"\]\((?:\.\./)?examples/(tutorials/\w+)\.py\)", r"](\1.md)", markdown)
    return re.sub(r"\[([^\]]*)\]\((?:\.\./)*((?:examples|benchmarks|src|tests)\b(?!\.md)[^)]*)\)", _as_path, markdown)


def on_page_content(content, **context):
    # Browsers typeset MathML themselves, so the site needs no script from the network.
    def typeset(found):
        mathml = convert(html.unescape(found[2]).strip(), display="block" if found[1] == "div" else "inline")
        for pattern, replacement in AS_IN_TEX.items():
            mathml = re.sub(pattern, replacement, mathml)
        return mathml

    return re.sub(r'<(div|span) class="arithmatex">\\[\[(](.*?)\\[\])]</\1>', typeset, content, flags=re.DOTALL)


def _as_path(link):
    label, path = link.groups()
    return f"`{path}`" if label.strip("`/") in path else f"{label} (`{path}`)"
