"""A table as Markdown, booktabs LaTeX and CSV, in each of which text stays text."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from tabulate import tabulate

from ensemblab.report.tables.model import Table, Value

ROWS_ON_A_PAGE = 28  # which leaves room for the headings of sections
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi - pi rho varsigma sigma tau upsilon"
_CAPITALS = {"Γ": "Gamma", "Δ": "Delta", "Θ": "Theta", "Λ": "Lambda", "Π": "Pi", "Σ": "Sigma", "Φ": "Phi", "Ω": "Omega"}
_MATHS = {"±": "pm", "×": "times", "·": "cdot", "≤": "leq", "≥": "geq", "≈": "approx", "→": "rightarrow", "µ": "mu"}
_LATEX = {
    **{chr(ord("α") + i): rf"$\{name}$" for i, name in enumerate(f"{_GREEK} phi chi psi omega".split()) if name != "-"},
    **{char: rf"$\{name}$" for char, name in (_CAPITALS | _MATHS).items()},
    **{char: rf"\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # after a row's \\ these would be read as its arguments
    **{char: rf"\textsuperscript{{{digit}}}" for digit, char in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "°": r"\textdegree{}",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "æ": r"\ae{}",
    "ł": r"\l{}",
    '"': "''",
    "’": "'",
    "−": "$-$",
    "–": r"\textendash{}",
    "—": r"\textemdash{}",
}
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


def write_table(table: Table, folder: Path) -> None:
    for kind, text in {"md": as_markdown(table), "tex": as_latex(table), "tabular.tex": as_tabular(table)}.items():
        (folder / f"{table.name}.{kind}").write_bytes(text.encode())
    # Without the byte-order mark, Excel misreads L² and every accent.
    (folder / f"{table.name}.csv").write_bytes(as_csv(table).encode("utf-8-sig"))


def as_markdown(table: Table) -> str:
    lines = []
    for section, rows in table.blocks:
        lines += [[f"*{markdown(section)}*"] + [""] * (len(table.columns) - 1)] * bool(section)
        lines += [[f"**{markdown(e.text)}**" if e.bold else markdown(e.text) for e in row.entries] for row in rows]
    titles = [markdown(column.full_title) for column in table.columns]
    sides = ["right" if column.numeric else "left" for column in table.columns]
    body = tabulate(lines, titles, "pipe", disable_numparse=True, colalign=sides)
    notes = [f"> **Note.** {markdown(note)}" for note in table.notes]
    return "\n\n".join([f"### {markdown(table.title)}", *notes, body, markdown(table.caption)]) + "\n"


def as_latex(table: Table) -> str:
    """One float, or one for each page of a long table."""
    pages = [table.rows[start : start + ROWS_ON_A_PAGE] for start in range(0, len(table.rows), ROWS_ON_A_PAGE)]
    floats = ["\n".join(_float(replace(table, rows=rows), first=index == 0)) for index, rows in enumerate(pages)]
    return "% Needs \\usepackage{booktabs,graphicx}\n" + "\n\\clearpage\n".join(floats) + "\n"


def as_tabular(table: Table) -> str:
    """Only the tabular, to \\input under a caption of one's own. What the float says around it is in comments."""
    comments = [r"Needs \usepackage{booktabs}", *map(latex, (table.title, *table.notes, table.caption))]
    # The last % keeps the line's end from becoming a space inside a box.
    return "\n".join([*(f"% {comment}" for comment in comments if comment), *_tabular(table)]) + "%\n"


def _float(table: Table, first: bool) -> Iterator[str]:
    """A table wider than the text is scaled to fit. The notes, and how to read it, are set under it."""
    yield from (r"\begin{table}[htbp]", r"\centering\small")
    yield rf"\caption{{{latex(table.title)}{'' if first else ', continued'}.}}"
    yield from [rf"\label{{tab:{table.name}}}"] * first
    yield from (r"\smallskip", r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%")
    yield "\n".join(_tabular(table)) + "}"
    if remarks := " ".join([*(rf"\emph{{{latex(note)}}}" for note in table.notes), latex(table.caption) * first]):
        yield rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize\raggedright {remarks.strip()}}}"
    yield r"\end{table}"


def _tabular(table: Table) -> Iterator[str]:
    yield from (rf"\begin{{tabular}}{{{''.join('r' if each.numeric else 'l' for each in table.columns)}}}", r"\toprule")
    if table.spans:
        yield _row([rf"\multicolumn{{{span}}}{{c}}{{{latex(group)}}}" for group, span in table.spans])
        ends = zip(table.spans, accumulate(span for _, span in table.spans), strict=True)
        yield " ".join(rf"\cmidrule(lr){{{end - span + 1}-{end}}}" for (group, span), end in ends if group)
    yield _row([latex(column.title) for column in table.columns])
    for section, rows in table.blocks:
        yield r"\midrule"
        if section:
            yield _row([rf"\multicolumn{{{len(table.columns)}}}{{l}}{{\emph{{{latex(section)}}}}}"])
        for row in rows:
            yield _row([rf"\textbf{{{latex(e.text)}}}" if e.bold else latex(e.text) for e in row.entries])
    yield from (r"\bottomrule", r"\end{tabular}")


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def as_csv(table: Table) -> str:
    """Numbers at full precision, one to a field. The table's notes are in the first row's last field."""
    keys = [
        (index, key)
        for index in range(len(table.columns))
        for key in dict.fromkeys(key for row in table.rows for key in row.entries[index].values) or [""]
    ]
    lines: list[list[Value]] = [[f"{table.columns[index].full_title} {key}".strip() for index, key in keys]]
    lines += [[row.entries[index].values.get(key) for index, key in keys] for row in table.rows]
    if any(sections := [row.section for row in table.rows]):
        lines = [[section, *line] for section, line in zip([table.sections, *sections], lines, strict=True)]
    if table.notes:
        lines = [[*line, {0: "Note", 1: " ".join(table.notes)}.get(index)] for index, line in enumerate(lines)]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows([spreadsheet(value) if isinstance(value, str) else value for value in line] for line in lines)
    return text.getvalue()


def one_line(text: str) -> str:
    return " ".join("".join(" " if unicodedata.category(char) == "Cc" else char for char in text).split())


def latex(text: str) -> str:
    """ASCII that pdflatex sets without any package. A character that it has no glyph for becomes its code point."""
    return re.sub("-(?=-)", "-{}", "".join(map(_latex_character, unicodedata.normalize("NFC", one_line(text)))))


def _latex_character(char: str) -> str:
    if char in _LATEX or char.isascii():
        return _LATEX.get(char, char)
    base, *marks = list(unicodedata.normalize("NFD", char))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{base}}}"
    return f"{{[}}U+{ord(char):04X}{{]}}"


def markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", one_line(text))


def spreadsheet(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the text as a formula."""
    return f"'{text}" if one_line(text).startswith(("=", "+", "-", "@")) else text
