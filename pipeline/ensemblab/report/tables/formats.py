"""A table as Markdown, booktabs LaTeX and CSV."""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from pathlib import Path

from ensemblab.report.escape import latex, markdown, spreadsheet
from ensemblab.report.tables.model import Column, Entry, Table, TableRow, Value

ROWS_ON_A_PAGE = 32


def write_table(table: Table, folder: Path) -> None:
    (folder / f"{table.name}.md").write_bytes(as_markdown(table).encode())
    (folder / f"{table.name}.tex").write_bytes(as_latex(table).encode())
    (folder / f"{table.name}.tabular.tex").write_bytes(as_tabular(table).encode())
    # Without the byte-order mark, Excel misreads L² and every accent.
    (folder / f"{table.name}.csv").write_bytes(as_csv(table).encode("utf-8-sig"))


def with_headings(rows: Sequence[TableRow]) -> Iterator[tuple[str, TableRow]]:
    """Each row, with the name of its section if it is the first there."""
    for index, row in enumerate(rows):
        yield "" if index and rows[index - 1].section == row.section else row.section, row


def as_markdown(table: Table) -> str:
    lines = [[markdown(_full_title(column)) for column in table.columns]]
    for heading, row in with_headings(table.rows):
        lines += [[f"*{markdown(heading)}*"] + [""] * (len(table.columns) - 1)] if heading else []
        lines.append([f"**{markdown(entry.text)}**" if entry.bold else markdown(entry.text) for entry in row.entries])
    widths = [max(4, *map(len, cells)) for cells in zip(*lines, strict=True)]
    layout = [(width, column.numeric) for width, column in zip(widths, table.columns, strict=True)]
    lines.insert(1, ["-" * (width - 1) + (":" if numeric else "-") for width, numeric in layout])
    padded = [
        [
            cell.rjust(width) if numeric else cell.ljust(width)
            for cell, (width, numeric) in zip(line, layout, strict=True)
        ]
        for line in lines
    ]
    body = "\n".join(f"| {' | '.join(line)} |" for line in padded)
    notes = [f"> **Note.** {markdown(note)}" for note in table.notes]
    return "\n\n".join([f"### {markdown(table.title)}", *notes, body, markdown(table.caption)]) + "\n"


def as_latex(table: Table) -> str:
    """One float, or one for each page of a long table. A table wider than the text is scaled to fit."""
    floats = ["\n".join(_float(table, rows, first=index == 0)) for index, rows in enumerate(_pages(table.rows))]
    return "% Needs \\usepackage{booktabs,graphicx}\n" + "\n\\clearpage\n".join(floats) + "\n"


def as_tabular(table: Table) -> str:
    """Only the tabular, to \\input under a caption of one's own. What the float says around it is in comments."""
    comments = [r"Needs \usepackage{booktabs}", *map(latex, (table.title, *table.notes, table.caption))]
    # The last % keeps the line's end from becoming a space inside a box.
    return "\n".join([*(f"% {comment}" for comment in comments if comment), *_tabular(table, table.rows)]) + "%\n"


def _pages(rows: Sequence[TableRow]) -> list[list[TableRow]]:
    """A section is split only if it is longer than a page."""
    pages: list[list[TableRow]] = [[]]
    for _, run in groupby(rows, lambda row: row.section):
        section = list(run)
        for start in range(0, len(section), ROWS_ON_A_PAGE):
            part = section[start : start + ROWS_ON_A_PAGE]
            if len(pages[-1]) + len(part) > ROWS_ON_A_PAGE:
                pages.append([])
            pages[-1] += part
    return pages


def _float(table: Table, rows: Sequence[TableRow], first: bool) -> Iterator[str]:
    """The caption is the title alone. The notes, and how to read the table, are set under it."""
    yield r"\begin{table}[htbp]"
    yield r"\centering\small"
    yield rf"\caption{{{latex(table.title)}{'' if first else ', continued'}.}}"
    if first:
        yield rf"\label{{tab:{table.name}}}"
    yield r"\smallskip"
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield "\n".join(_tabular(table, rows)) + "}"
    remarks = [*(rf"\emph{{{latex(note)}}}" for note in table.notes), latex(table.caption) if first else ""]
    if any(remarks):
        yield rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize\raggedright {' '.join(remarks).strip()}}}"
    yield r"\end{table}"


def _tabular(table: Table, rows: Sequence[TableRow]) -> Iterator[str]:
    yield rf"\begin{{tabular}}{{{''.join('r' if column.numeric else 'l' for column in table.columns)}}}"
    yield r"\toprule"
    if table.spans:
        yield _latex_row([rf"\multicolumn{{{span}}}{{c}}{{{latex(group)}}}" for group, span in table.spans])
        ends = accumulate(span for _, span in table.spans)
        ruled = [(end - span + 1, end) for (group, span), end in zip(table.spans, ends, strict=True) if group]
        yield " ".join(rf"\cmidrule(lr){{{start}-{end}}}" for start, end in ruled)
    yield _latex_row([latex(column.title) for column in table.columns])
    for index, (heading, row) in enumerate(with_headings(rows)):
        if heading or index == 0:
            yield r"\midrule"
        if heading:
            yield _latex_row([rf"\multicolumn{{{len(table.columns)}}}{{l}}{{\emph{{{latex(heading)}}}}}"])
        yield _latex_row([_latex_entry(entry) for entry in row.entries])
    yield r"\bottomrule"
    yield r"\end{tabular}"


def _latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _latex_entry(entry: Entry) -> str:
    return rf"\textbf{{{latex(entry.text)}}}" if entry.bold else latex(entry.text)


def as_csv(table: Table) -> str:
    """Numbers at full precision, one to a field. The table's notes are in the first row's last field."""
    keys = [
        (index, key)
        for index in range(len(table.columns))
        for key in dict.fromkeys(key for row in table.rows for key in row.entries[index].values) or [""]
    ]
    lines: list[list[Value]] = [[f"{_full_title(table.columns[index])} {key}".strip() for index, key in keys]]
    lines += [[row.entries[index].values.get(key) for index, key in keys] for row in table.rows]
    if any(row.section for row in table.rows):
        for line, section in zip(lines, [table.sections, *(row.section for row in table.rows)], strict=True):
            line.insert(0, section)
    if table.notes:
        for index, line in enumerate(lines):
            line.append({0: "Note", 1: " ".join(table.notes)}.get(index))
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [spreadsheet(value) if isinstance(value, str) else value for value in line] for line in lines
    )
    return text.getvalue()


def _full_title(column: Column) -> str:
    return f"{column.group} / {column.title}" if column.group else column.title
