"""MkDocs hooks for the tutorials, which mkdocs-gallery turns into pages.

The plugin would run them all in the process of the build, where `covary.install()` cannot be undone. So this file, as a
script, has the plugin run one tutorial in a new process, and the build itself only collects the pages.

TUTORIALS=REGEX runs only those whose names match. The others keep their last results, if they have any.
"""

import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import matplotlib
from mkdocs.config import load_config
from mkdocs.exceptions import PluginError
from mkdocs.plugins import event_priority, get_plugin_logger

ROOT = Path(__file__).parent.parent
REWRITES = {
    # A tutorial's links are written for the repository.
    r"\]\((\w+)\.py\)": r"](\1.md)",
    r"\]\(\.\./\.\./docs/": "](../",
    # The plugin assumes a server's directory URLs, and the site opens from a folder.
    r'(href="\w+)"': r'\1.html"',
    r' srcset="[^"]*"': "",
    r"!!! note\s+Click \[here\].*\n.*\n": "",  # it would stand above the title
    r"Out:\n.*\n\n```\{\.shell": "```{.text",  # what a tutorial prints is no shell code
    r"(Download [\w ]+): [\w.]+": r"\1",
}

log = get_plugin_logger("tutorials")
logging.getLogger("mkdocs.plugins.mkdocs-gallery").setLevel(logging.WARNING)  # it would report that it ran none


@event_priority(100)  # before the plugin looks for results
def on_pre_build(config):
    (folder,) = config.plugins["gallery"].config["examples_dirs"]
    for script in sorted(Path(folder).glob("*.py")):
        if re.search(os.environ.get("TUTORIALS", ""), script.name):
            command = [sys.executable, __file__, config.config_file_path, script.name]
            log.info(f"Running {script.name}")
            if subprocess.run(command, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1", "TQDM_DISABLE": "1"}).returncode:
                raise PluginError(f"The tutorial {script} failed.")


def on_page_markdown(markdown, page, **context):
    if not page.file.src_uri.startswith("tutorials/"):
        return markdown
    for pattern, replacement in REWRITES.items():
        markdown = re.sub(pattern, replacement, markdown)
    return markdown


def run_tutorial(config_file, name):
    matplotlib.rc_file(ROOT / "docs" / "matplotlibrc")
    config = load_config(config_file, hooks=[])
    plugin = config.plugins["gallery"]
    plugin.config.update(filename_pattern=re.escape(name), run_stale_examples=True, abort_on_example_error=True)
    plugin.on_pre_build(plugin.on_config(config))


if __name__ == "__main__":
    run_tutorial(*sys.argv[1:])
