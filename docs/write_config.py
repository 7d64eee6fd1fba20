"""Writes docs/config.md from the options that the code declares: `python docs/write_config.py`."""

import json
import typing
from pathlib import Path

from runner.config.options import describe, section_class
from runner.config.recipes import built_in_targets
from runner.config.settings import Settings

PAGE = Path(__file__).with_name("config.md")
INTRODUCTION = """# Config reference

Generated from the code by `python docs/write_config.py`. `python -m runner --cfg job` shows a job's values,
which the presets in `conf/` may have changed from these defaults.

A key marked † is a *machine key*: it does not decide the result, so it may change when a run continues.
A name pattern is a shell pattern that matches whole dot-separated parts anywhere in a name: `bias`,
`blocks.0`, `norm*`.
"""


def rows(options, prefix="", in_machine_section=False):
    defaults = options.defaults()
    for key, (annotation, rules) in options.declared().items():
        is_machine = in_machine_section or rules.machine
        name = f"`{prefix}{key}`{' †' * is_machine}"
        if section := section_class(annotation):
            yield from rows(section, f"{prefix}{key}.", is_machine)
            continue
        bounds = {"≥": rules.minimum, ">": rules.above, "≤": rules.maximum, "<": rules.below}
        kind = ", ".join([describe(annotation), *(f"{s} {v}" for s, v in bounds.items() if v is not None)])
        default = "required" if defaults[key] == "???" else f"`{json.dumps(defaults[key])}`"
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in (name, kind, default, rules.doc)) + " |"
        for inner in filter(None, map(section_class, typing.get_args(annotation))):
            place = "N" if typing.get_origin(annotation) is list else "NAME"
            yield from rows(inner, f"{prefix}{key}.{place}.", is_machine)


def page():
    parts = [INTRODUCTION]
    for title, options in [("Every run", Settings), *((f"`{t}`", o) for t, o in built_in_targets())]:
        table = ["| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows(options)]
        parts.append(f"## {title}\n\n" + ("\n".join(table) if options.declared() else "No options.") + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
