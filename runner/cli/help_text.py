"""Formats the text that `--help` prints, for the program and for each command."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from runner.config.options import Options
from runner.store.run_record import as_text

WIDTH = 100
_INDENT = "  "


def _wrapped(text: str, first: str = "", others: str = "") -> str:
    """Wraps `text`. Its first line begins with `first`, and the further lines with `others`."""
    return textwrap.fill(text, WIDTH, initial_indent=first, subsequent_indent=others, break_on_hyphens=False)


def command_list(summaries: Mapping[str, str]) -> str:
    """Returns a line for each command, with its summary."""
    width = max(map(len, summaries), default=0)
    return "\n".join(f"{_INDENT}{name:{width}}  {summary}" for name, summary in summaries.items())


def group_list(groups: Mapping[str, Sequence[str]]) -> str:
    """Returns each config group with its options. `experiment` comes first, since it chooses the others."""
    names = sorted(groups, key=lambda name: name != "experiment")
    return "\n".join(_wrapped(f"{name}: {', '.join(groups[name])}", _INDENT, 3 * _INDENT) for name in names)


def command_help(
    usage: str, paragraphs: Iterable[str], options: type[Options] | None, examples: Iterable[str]
) -> str:
    """Returns the whole help of one command."""
    sections = [f"Usage: {usage}", *map(_wrapped, paragraphs)]
    if options:
        sections.append("\n".join(["Options, with their defaults:", *_option_lines(options)]))
    sections.append("\n".join(["Examples:", *(_INDENT + example for example in examples)]))
    return "\n\n".join(sections)


def _option_lines(options: type[Options]) -> Iterator[str]:
    """Yields each option with its default and description. The lines of a description keep their indent."""
    defaults = options.defaults()
    for key, (_, rules) in options.declared().items():
        yield f"{_INDENT}{key}={'... (required)' if defaults[key] == '???' else as_text(defaults[key])}"
        for line in rules.doc.splitlines():
            indent = 3 * _INDENT + line.removesuffix(line.lstrip())
            yield _wrapped(line.lstrip(), indent, indent + _INDENT * line.startswith(" "))
