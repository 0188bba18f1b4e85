"""List the source as it is now in numerics.json, once the recorded trajectories have shown what it computes.

    python scripts/list_numerics.py             no number has changed: every part keeps its revision
    python scripts/list_numerics.py PART...     these parts give other numbers now, and retrain whatever uses them

It also lists new settings' defaults, and leaves the released ones as they are.
"""

import json
import sys
from pathlib import Path

import ensemblab
from ensemblab.config.catalog import ARCHITECTURES
from ensemblab.config.numerics import REGISTER, Numerics
from ensemblab.config.settings import Network, Recipe
from ensemblab.config.specs import Job, Teacher
from ensemblab.methods import built_in
from ensemblab.study import Study


def main() -> None:
    listed, numerics = json.loads(REGISTER.read_bytes()), Numerics(Study.at(Path()))
    methods = {
        f"{kind.__module__.removeprefix('ensemblab.methods.')}:{kind.__name__}": kind for kind in built_in().values()
    }
    public = [f"{home}.{name}" for name, home in ensemblab._HOMES.items() if name != "load_study"]
    public += ["methods.predictors.method_of"]
    parts = ["loop", "network", *(f"network {arch}" for arch in ARCHITECTURES), *public]
    parts += [f"methods.{code.replace(':', '.')}" for code in methods]
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"Unknown: {', '.join(unknown)}. The parts are: {', '.join(parts)}")
    for part in parts:
        before, revision = listed["revisions"].get(part, (None, numerics.digest(part)))
        listed["revisions"][part] = [numerics.digest(part), numerics.digest(part) if part in sys.argv[1:] else revision]
        if before != numerics.digest(part):
            print(f"{part}: {'new numbers' if part in sys.argv[1:] else 'the same numbers'}")
    groups = {kind.__name__: kind for kind in (Job, Network, Recipe, Teacher)}
    for name, kind in (groups | {code: kind.Settings for code, kind in methods.items()}).items():
        fields = {key: field for key, field in kind.model_fields.items() if not field.is_required()}
        defaults = {key: field.get_default(call_default_factory=True) for key, field in fields.items()}
        listed["defaults"][name] = defaults | listed["defaults"].get(name, {})
    rows = {
        title: ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in listed[title].items()) for title in listed
    }
    REGISTER.write_text("{\n" + ",\n".join(f' "{title}": {{\n{text}\n }}' for title, text in rows.items()) + "\n}\n")


if __name__ == "__main__":
    main()
