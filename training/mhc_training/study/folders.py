"""The folders of a study's runs. `study.json` lists them, so a run keeps its folder when the grid grows."""

from pathlib import Path
from typing import Any, NamedTuple

from ..run_dir.record import read_record


class RunKey(NamedTuple):
    """What tells the runs of one study apart."""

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

    def assign(self, key: RunKey, name: str) -> Path:
        """Gives the run's folder, which is called `name` unless the run has one already."""
        path: Path = self._parent / self._names.setdefault(key, name)
        if (path / "run.json").exists():
            recipe = read_record(path / "run.json")["recipe"]
            if (recipe["max_steps"], recipe["learning_rate"]) != (key.max_steps, key.learning_rate):
                raise ValueError(f"{path} has another length or learning rate than its study. Move it out of there.")
        return path

    def stored(self) -> list[dict[str, Any]]:
        return [key._asdict() | {"folder": name} for key, name in self._names.items()]
