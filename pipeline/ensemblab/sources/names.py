"""Which spellings mean the same class, and which images belong to one patient, lesion or video."""

import re
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ensemblab.errors import warn
from ensemblab.sources.listing import some

SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= {"val": "val", "valid": "val", "validation": "val"}
MISSING = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "unknown", "missing", "-", "?", ".", "-1"}
ID = "(ids?|no|nb?r|num|number|name|code|key|hash|idx|index|u?uid|instanceuid)"  # how the name of an id column may end
INVISIBLE = re.compile("[\0-\x08\x0e-\x1b\x7f\xad\u200b\u2060\ufeff]")


def as_text(name: str) -> str:
    r"""macOS writes é as two characters, and a file's name may have bytes that are not UTF-8, which become \xe9."""
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))


def name_key(name: str) -> str:
    """What `Cat` and `cat ` share, or `1` and `1.0`. A lone letter keeps its case, as in a data set of letters."""
    text = re.sub(r"^([+-]?\d+)(\.0+|,00?)$", r"\1", " ".join(INVISIBLE.sub("", as_text(name)).split()))
    return text if len(text) == 1 else text.lower()


def one_spelling(labels: Iterable[str]) -> dict[str, str]:
    """For each label, its class's name: the shortest of its spellings, and then the commonest."""
    counts, spellings = Counter(labels), defaultdict(list)
    for label in sorted(counts, key=lambda label: (len(label), -counts[label], label)):
        spellings[name_key(label)].append(label)
    if merged := [" = ".join(map(repr, each)) for each in spellings.values() if len(each) > 1]:
        warn(f"these spellings are read as one class: {some(merged)}")
    if letters := [f"{key} and {key.lower()}" for key in spellings if key != key.lower() in spellings]:
        warn(f"these letters are different classes. If they are one, spell them alike: {some(letters)}")
    return {label: each[0] for each in spellings.values() for label in each}


def find_groups(ids: Sequence[Mapping[str, str]], labels: Sequence[str]) -> list[str]:
    """Each image's group, from its cells in a table's id columns: images that share a value in any are in one."""
    groups = [""] * len(ids)
    for column in dict.fromkeys(column for cells in ids for column in cells):
        keys = (name_key(cells.get(column, "")).casefold() for cells in ids)
        values = ["" if key in MISSING else f"{column} {key}" for key in keys]
        known = {(value, label) for value, label in zip(values, labels, strict=True) if value}
        joined = _joined(groups, values) if any(groups) else values
        if len(dict(known)) <= 2 and not re.fullmatch(f"group|.+{ID}", column):
            warn(f"`{column}` has at most two values, so it is taken for a finding, and is not used for splitting")
        elif column != "group" and len(known) == len(dict(known)) == len(set(dict(known).values())) == len(set(labels)):
            warn(f"each class has one `{column}`, so no test image can be of another `{column}` than training's")
        elif any(groups) and _largest(joined) > max(_largest(groups), len(ids) / 2):  # such as each patient's lesion 1
            warn(f"`{column}` is not used for splitting, since with it most images would be in one group")
        else:
            print(f"Images that share a `{column}` stay in one split.", file=sys.stderr)
            groups = joined
    return groups


def _joined(groups: list[str], values: list[str]) -> list[str]:
    from scipy.cluster.hierarchy import DisjointSet  # only here, since importing it takes longer than most tables

    sets = DisjointSet(groups + values)
    for pair in filter(all, zip(groups, values, strict=True)):
        sets.merge(*pair)
    return [sets[group or value] for group, value in zip(groups, values, strict=True)]


def _largest(groups: list[str]) -> int:
    return max(Counter(filter(None, groups)).values())
