"""Draws the docs' figures, tables and chart from the files in results/. A test checks that they are up to date.

    python benchmarks/draw.py

A page marks each drawn part with the name of its template in docs/templates/. The templates call the methods of
`Results`. Their keys end with a unit, as in "pairformer | update | 768 | forward | opreg | us".
"""

import re
from collections import defaultdict
from itertools import product, takewhile
from pathlib import Path

import jinja2
import measurements

import opreg
from opreg.core import catalog
from opreg.testing.samples import record_of

ROOT = Path(__file__).parent.parent
PAGES = ("README.md", "docs/performance.md", "docs/quantization.md")
DRAWN = re.compile(r"(<!-- Drawn by benchmarks/draw.py from docs/templates/(\S+) -->\n).*?(<!-- End -->)", re.S)
FIELD = re.compile(r"{(.+?)}")
NOT_PEERS = ("baseline", "opreg", "opreg+compile", *catalog.BUILT_IN)


class Results:
    """The figures of all machines, as the text that their files hold."""

    def __init__(self, folder):
        files = map(measurements.read, sorted(folder.glob("*.ini")))
        self.files = {file["machine"]["label"]: file for file in files}
        self.figures = {label: _with_best_peers(dict(_figures(file))) for label, file in self.files.items()}

    def figure(self, machine, key):
        if key not in self.figures.get(machine, ()):
            raise LookupError(f"the file of the {machine} has no figure for {key!r}: measure it with --save")
        return self.figures[machine][key]

    def ratio(self, machine, key, numerator, denominator):
        """The quotient of two figures, whose keys differ where `key` has a pair of braces."""
        above, below = (float(self.figure(machine, key.format(part))) for part in (numerator, denominator))
        return f"{above / below:.1f}"

    def table(self, pattern, device="cuda", requires=None, **choices):
        """A table of the figures whose keys match `pattern`, from each machine with such a device.

        The values of the field `{column}` are the columns, and those of capitalised fields tell the rows apart. The
        values of any other field share a cell. A field takes whatever one part of a key holds, unless `choices` has a
        list of its values, or a dictionary from those to labels. Such a value may span several parts. A row
        with no figure in the column `requires` is left out.
        """
        fields = FIELD.findall(pattern)
        heads = [field for field in fields if field[0].isupper()]
        shared = [field for field in fields if field not in (*heads, "column")]
        choices = {field: _labelled(values) for field, values in choices.items()}

        def group(field):
            return f"({'|'.join(map(re.escape, choices[field]))})" if field in choices else "([^|]+)"

        def label(field, value):
            text = choices.get(field, {}).get(value, value)
            return f"`{text}`" if text in opreg.ops.__all__ else text

        def order(field, value):
            return list(choices[field]).index(value) if field in choices else measurements.natural_order(value)

        regex = "".join(group(part) if i % 2 else re.escape(part) for i, part in enumerate(FIELD.split(pattern)))
        rows = defaultdict(lambda: defaultdict(dict))
        for machine, figures in self.figures.items():
            for key, figure in figures.items() if self.files[machine]["machine"]["device"] == device else ():
                if match := re.fullmatch(regex, key):
                    found = dict(zip(fields, match.groups()))
                    row = rows[(machine, *(found[field] for field in heads))]
                    row[found["column"]][tuple(found[field] for field in shared)] = figure
        rows = {labels: row for labels, row in rows.items() if requires is None or requires in row}
        if not rows:
            return "No figure is on record yet."

        columns = sorted({column for row in rows.values() for column in row}, key=lambda c: order("column", c))
        places = list(product(*(choices[field] for field in shared)))
        lines, above = [["Machine", *heads, *(label("column", column) for column in columns)]], ()
        for row in sorted(rows, key=lambda row: (row[0], *map(order, heads, row[1:]))):
            repeated = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(row, above))))
            labels = [""] * repeated + [row[0], *map(label, heads, row[1:])][repeated:]
            lines.append(labels + [_cell(rows[row][column], places) for column in columns])
            above = row
        absent = [text for column, text in choices.get("column", {}).items() if column not in columns]
        return _markdown(lines) + (f"\n\nNot on record: {'; '.join(absent)}." if absent else "")


def _figures(file):
    for key, text in file["measurements"].items():
        for figure in text.split(","):
            if len(words := figure.split()) != 2:
                raise ValueError(f"{key}: expected figures as in '688 us, 576 MiB', but got {text!r}")
            yield f"{key} | {words[1]}", words[0]


def _with_best_peers(figures):
    """Adds the contender "best peer" to each measurement of an op, with figures such as "1.07 (liger)"."""
    peers = defaultdict(list)
    for key, figure in figures.items():
        case, contender, unit = key.rsplit(" | ", 2)
        if case.partition(" | ")[0] in opreg.ops.__all__ and contender not in NOT_PEERS:
            peers[f"{case} | best peer | {unit}"].append((float(figure), f"{figure} ({contender})"))
    return figures | {key: min(found)[1] for key, found in peers.items()}


def _labelled(values):
    return {str(value): values[value] if isinstance(values, dict) else str(value) for value in values}


def _cell(figures, places):
    """The figures in their places, with a dash for one that is missing before another."""
    return " / ".join(figures.get(place, "-") for place in places).rstrip("-/ ")


def _markdown(lines):
    head, *body = ["|" + "".join(f" {cell} |" if cell else " |" for cell in line) for line in lines]
    return "\n".join([head, "|---" * len(lines[0]) + "|", *body])


def first_cases(names):
    """Choices for a field that spans an op and its first benchmark case."""
    return {f"{name} | {next(iter(record_of(name).benchmarks))}": name for name in names.split()}


def drawn(results):
    """The text of each file that has figures."""
    loader = jinja2.FileSystemLoader(ROOT / "docs" / "templates")
    templates = jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True)
    templates.globals |= {name: getattr(results, name) for name in ("files", "figure", "ratio", "table")}
    templates.globals["first_cases"] = first_cases

    def render(name):
        return templates.get_template(name).render().strip() + "\n"

    def redraw(match):
        return f"{match[1]}\n{render(match[2])}\n{match[3]}"

    pages = {ROOT / page: DRAWN.sub(redraw, (ROOT / page).read_text(encoding="utf-8")) for page in PAGES}
    return pages | {ROOT / "docs" / "speed.svg": render("speed.svg.j2")}


if __name__ == "__main__":
    for path, text in drawn(Results(measurements.FOLDER)).items():
        path.write_text(text, encoding="utf-8")
