"""The folders of a study's runs. `study.json` lists them, so a run keeps its folder when the grid grows."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

from ..config.plan import Record
from ..run_dir.record import read_record


class RunKey(NamedTuple):
    """The fields that tell the runs of one study apart."""

    preset: str
    arm: str
    max_steps: int
    learning_rate: float
    seed: int


class RunFolders:
    def __init__(self, study_file: Path, stored: list[dict[str, Any]]) -> None:
        self._parent = study_file.with_name("runs")
        try:
            self._names = {RunKey(*(row[field] for field in RunKey._fields)): row["folder"] for row in stored}
            outside = [name for name in self._names.values() if name in ("", "..") or Path(name).name != name]
        except (KeyError, TypeError) as error:
            raise ValueError(f"{study_file} has a damaged list of runs: {error!r}") from None
        if outside:
            raise ValueError(f"{study_file} is damaged: it lists {outside[0]!r}, which is no folder in {self._parent}.")
        self._shared = {row["folder"] for row in stored if row.get("shared_hardware")}
        self._taken = {name.casefold() for name in self._names.values()}  # Some file systems ignore case.

    def assign(self, key: RunKey, name: str) -> Path:
        """Returns the run's folder. That is called `name`, unless the run has one already or another run has that."""
        if key not in self._names:
            names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
            self._names[key] = next(each for each in names if each.casefold() not in self._taken)
            self._taken.add(self._names[key].casefold())
        return self._parent / str(self._names[key])

    def note_start(self, run: Path, shares_hardware: bool) -> None:
        """Notes how a run is about to be trained. Once a part of it has shared hardware, it is never timed."""
        if shares_hardware:
            self._shared.add(run.name)
        elif not (run / "run.json").exists():
            self._shared.discard(run.name)

    def shared_hardware(self, run: Path) -> bool:
        return run.name in self._shared

    def begun(self) -> dict[RunKey, Record]:
        """Reads the records of the listed runs that have begun, whether or not the grid still has them."""
        paths = {key: self._parent / name / "run.json" for key, name in self._names.items()}
        return {key: read_record(path) for key, path in paths.items() if path.exists()}

    def stored(self) -> list[dict[str, Any]]:
        return [
            key._asdict() | {"folder": name} | ({"shared_hardware": True} if name in self._shared else {})
            for key, name in self._names.items()
        ]
