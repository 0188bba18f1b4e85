"""Give every run its name, role, parent and description: the study's current one, a sweep's, or superseded.

It needs only the runs' tags and the study's folder, so it also puts right what earlier releases wrote.
"""

import colorsys
import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ensemblab.study import Study
from ensemblab.tracking import notes
from ensemblab.tracking.mirror import update
from ensemblab.tracking.standing import current_uids, name_of
from ensemblab.tracking.store import Store
from ensemblab.tracking.tags import (
    CURRENT,
    EXPERIMENTS,
    NAME,
    PARENT,
    REPORT,
    ROLE,
    SHARED,
    SOURCES,
    SWEEP,
    TRIALS,
    TUNING,
    UID,
)
from ensemblab.tracking.views import save_views

if TYPE_CHECKING:
    from mlflow.entities import Run

COLOUR = "mlflow.runColor"
GOLDEN = 0.381966  # of the colour wheel: each step lands far from all the earlier ones


@dataclass
class Place:
    role: str
    name: str
    parent: "Run | None" = None
    sweeps: dict[str, str] = field(default_factory=dict)


def arrange(study: Study, store: Store) -> int:
    """Returns how many runs changed."""
    with store.lock:
        known = store.runs()
        runs = {uid: run for uid, run in known.items() if run.info.lifecycle_stage == "active"}
        layout = _Layout(store, runs, current_uids(Study.at(study.home), known) & runs.keys())
        # A current run takes its name last, when whichever had it has given it up.
        changed = sum(layout.apply(uid) for uid in sorted(runs, key=lambda uid: uid in layout.current))
        keys = {name: list(point.data.params) for (name, _), point in layout.points.items()}
        save_views(store, sorted({_group(runs[uid]) for uid in layout.current}), keys)
        return changed


class _Layout:
    def __init__(self, store: Store, runs: dict[str, "Run"], current: set[str]) -> None:
        self.store, self.runs, self.current = store, runs, current
        self.uids = {run.info.run_id: uid for uid, run in runs.items()}
        self.sweeps: dict[str, Run] = {}
        self.points: dict[tuple[str, str], Run] = {}
        for run in runs.values():
            for name, value in _sweep_tags(run).items():
                if run.data.tags.get("method") == "sweep":
                    self.sweeps[name] = run
                elif run.data.tags.get("method") == "sweep_point":
                    self.points[name, value] = run
        # Oldest first, so a trial that several searches share goes under the latest, which also has the plain name.
        searches = sorted(
            (run for run in runs.values() if TRIALS in run.data.tags), key=lambda run: run.info.start_time
        )
        self.search_of = {uid: run for run in searches for uid in run.data.tags[TRIALS].split()}
        self.latest_search = {name_of(run): run for run in searches if "dvc_experiment" not in run.data.tags}
        self.places = {uid: self._place(uid) for uid in runs}
        taken: set[str] = set()
        for uid in sorted(runs, key=lambda uid: uid not in current):
            if self.places[uid].name in taken:
                self.places[uid].name += f" ({uid[:8]})"
            taken.add(self.places[uid].name)
        self.holders = {name_of(runs[uid]): uid for uid in current}
        self.coloured = Counter(_group(run) for run in runs.values() if COLOUR in run.data.tags)

    def apply(self, uid: str) -> bool:
        run, place, client = self.runs[uid], self.places[uid], self.store.client
        had = run.data.tags
        tags = {NAME: name_of(run), ROLE: place.role, **{SWEEP + name: value for name, value in place.sweeps.items()}}
        tags[notes.NOTE] = notes.merged(had.get(notes.NOTE, ""), self._description(uid))
        if "dataset" in had:
            tags["group"] = _group(run)
            tags[COLOUR] = had.get(COLOUR) or self._next_colour(_group(run))
        if place.parent:
            tags[PARENT] = place.parent.info.run_id
        changed = update(self.store, run, tags, self._inherited(run), {}, run.info.status)
        if PARENT in had and not place.parent:
            client.delete_tag(run.info.run_id, PARENT)
            changed = True
        if run.info.run_name != place.name:
            client.update_run(run.info.run_id, name=place.name)
            changed = True
        return changed

    def _place(self, uid: str) -> Place:
        run = self.runs[uid]
        name, tags, sweeps = name_of(run), run.data.tags, self._used_by(run)
        homes = [self.sweeps.get(key) if at == SHARED else self.points.get((key, at)) for key, at in sweeps.items()]
        parents = {home.info.run_id: home for home in homes if home}
        if tags.get("method") in ("sweep", "sweep_point"):
            parent = self.sweeps.get(next(iter(sweeps), "")) if tags["method"] == "sweep_point" else None
            place = Place("sweep", name, parent)
        elif TUNING in (tags.get(ROLE), tags.get("method")):
            search = self.search_of.get(uid, run)
            stands = self.latest_search.get(name_of(search), search) is search and "dvc_experiment" not in tags
            place = Place(TUNING, name if stands else f"{name} ({uid[:8]})", self.search_of.get(uid))
        elif uid in self.current:
            place = Place(CURRENT, name)
        elif parents:  # it stays under the first sweep to use it
            parent = parents.get(tags.get(PARENT)) or next(iter(parents.values()))
            place = Place("sweep", f"{name} ({name_of(parent)})", parent)
        elif experiment := tags.get("dvc_experiment"):
            place = Place("experiment", f"{name} ({experiment}, {uid[:8]})")
        else:
            place = Place("superseded", f"{name} (superseded, {uid[:8]})")
        place.sweeps = sweeps
        if run.info.run_name != name and not run.info.run_name.startswith(f"{name} ("):  # a person chose it
            place.name = run.info.run_name
        return place

    def _used_by(self, run: "Run") -> dict[str, str]:
        """A report or a failed run belongs to the point that gave it, and a derived run to that of its sources."""
        tags, sweeps = run.data.tags, _sweep_tags(run)
        if tags.get("method") in ("sweep", "sweep_point"):
            return sweeps
        experiments = [tags.get("dvc_experiment"), *tags.get(EXPERIMENTS, "").split()]
        sweeps = {name: at for name, at in self.points if at in experiments} | sweeps
        sources = [_sweep_tags(source) for source in self._sources(run)]
        for name in sources[0] if sources else ():
            own = {source.get(name, "") for source in sources} - {SHARED}
            if len(own) < 2 and "" not in own:
                sweeps[name] = own.pop() if own else SHARED
        return sweeps

    def _sources(self, run: "Run") -> list["Run"]:
        return [self.runs[uid] for uid in run.data.tags.get(SOURCES, "").split() if uid in self.runs]

    def _teacher(self, run: "Run") -> "Run | None":
        return self.runs.get(self.uids.get(run.data.tags.get("teacher_run_id"), ""))

    def _inherited(self, run: "Run") -> dict[str, str]:
        """A student logs its teacher's recipe, a derived run its first source's settings, and a report its point's."""
        if run.data.tags.get("method") == REPORT:
            points = filter(None, map(self.points.get, self._used_by(run).items()))
            return {key: value for point in points for key, value in point.data.params.items()}
        if sources := self._sources(run):
            first, tags = sources[0], run.data.tags
            params = {**self._inherited(first), **first.data.params}
            own = {key: tags.get(key, "") for key in ("method", "variant", "seed", "arm") if key in params}
            return {key: value for key, value in (params | own).items() if value and key != "code"}
        teacher = self._teacher(run)
        swept = {key for point in self.points.values() for key in point.data.params}
        return {
            f"teacher.{key}": value
            for key, value in (teacher.data.params.items() if teacher else ())
            if key.startswith("recipe.") or (run.data.params.get(key) != value and key not in swept)
        }

    def _description(self, uid: str) -> list[str]:
        run, place, store = self.runs[uid], self.places[uid], self.store
        kind, lines = run.data.tags.get("method"), []
        if kind == "sweep":
            name = next(iter(place.sweeps))
            return notes.verdict(store, run, name, [point for (key, _), point in self.points.items() if key == name])
        if kind == "sweep_point":
            return self._point_description(run, place)
        if kind == TUNING:
            trials = [self.runs[uid] for uid in run.data.tags[TRIALS].split() if uid in self.runs]
            best = [trial for trial in trials if name_of(trial) == run.data.tags["chosen"]]
            return [f"Tuning chose {self._links(best)}, on validation images, from {self._links(trials)}."]
        if place.role == TUNING:
            lines.append("**This is a run of tuning, and no result.** It never saw the test images.")
        elif place.role == CURRENT:
            lines.append(f"This is the study's current {REPORT if kind == REPORT else 'run'}.")
        else:
            where = {"experiment": "It is from a DVC experiment.", "superseded": "It has been superseded."}
            belongs = f"It belongs to {self._links([place.parent])}." if place.parent else where[place.role]
            holder = self.runs.get(self.holders.get(name_of(run), ""))
            instead = f" The study's is {self._links([holder])}." if holder else ""
            lines.append(
                f"**This is not the study's current {REPORT if kind == REPORT else 'run'}.** {belongs}{instead}"
            )
        if kind == REPORT:
            lines.append(f"Read it: {notes.link(store, run, 'index.html', 'index.html')}. {notes.study_links(store)}")
        if teacher := self._teacher(run):
            lines.append(f"Its teacher is {self._links([teacher])}, whose recipe is in the `teacher.` parameters.")
        if sources := self._sources(run):
            lines.append(f"It was not trained, but averages the predictions of {self._links(sources)}.")
        if "diverged" in run.data.tags:
            lines.append("Its loss stopped being finite, so it has no result.")
        return lines

    def _point_description(self, point: "Run", place: Place) -> list[str]:
        """It lists its runs, because those that are the study's current ones are not nested under it."""
        own = [
            self.runs[uid]
            for uid, other in self.places.items()
            if other is not place and place.sweeps.items() <= other.sweeps.items()
        ]
        own.sort(key=lambda run: (name_of(run) != REPORT, name_of(run)))
        lines = [f"A point of {self._links([place.parent])}." if place.parent else "A point of a sweep."]
        return lines + [f"Its own runs: {self._links(own)}."] * bool(own)

    def _links(self, runs: list["Run"]) -> str:
        return notes.links(self.store, [(run, self.places[run.data.tags[UID]].name) for run in runs])

    def _next_colour(self, group: str) -> str:
        """An arm's seeds differ in hue, and neighbouring arms in lightness too."""
        self.coloured[group] += 1
        hue = zlib.crc32(group.encode()) / 2**32 + self.coloured[group] * GOLDEN
        rgb = colorsys.hls_to_rgb(hue % 1, (0.45, 0.28, 0.62)[list(self.coloured).index(group) % 3], 0.75)
        return "#" + bytes(round(255 * part) for part in rgb).hex()


def _group(run: "Run") -> str:
    """What the seeds of one arm have in common: their name, without the seed."""
    return name_of(run).removesuffix(f"/seed{run.data.tags.get('seed')}")


def _sweep_tags(run: "Run") -> dict[str, str]:
    return {key.removeprefix(SWEEP): value for key, value in sorted(run.data.tags.items()) if key.startswith(SWEEP)}
