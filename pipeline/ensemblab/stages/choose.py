"""Pick each arm's best trial, and write every job's key with those settings. Without tuning they stay as written."""

from ensemblab.config.choices import CHOICES, with_choices
from ensemblab.config.plan import read_written_plan, write_if_changed, write_keys
from ensemblab.errors import plain_errors
from ensemblab.study import Study


def choose_all(study: Study) -> None:
    plan, choices = read_written_plan(study), {}
    for search in plan.searches:
        from ensemblab.tuning.choose import choose  # here, so that an untuned study loses no time

        choices[search.arm] = choice = choose(study, plan, search)
        values = ", ".join(f"{name} {search.points[choice.winner][name]}" for name in search.space)
        print(f"{search.arm}: trial {choice.winner + 1} of {len(search.trials)}, with {values}")
    write_keys(with_choices(plan, choices), study)
    write_if_changed(study.choices, CHOICES.dump_json(choices, indent=1) + b"\n")


def main() -> None:
    with plain_errors():
        choose_all(Study.here())
