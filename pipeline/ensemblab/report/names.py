"""Names for the tables and figures that each family of methods has one of."""

_SUBTITLES = {"ste": "STE layers", "transfer": "transfer learning"}


def for_family(family: str, name: str, title: str) -> tuple[str, str]:
    """The file's name and the title. INE's are the plain ones."""
    return (name, title) if family == "ine" else (f"{family}_{name}", f"{title}, {_SUBTITLES[family]}")
