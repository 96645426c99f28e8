"""Chooses each arm's baseline, so that a gap has one cause: the connection, or else the other settings."""

from collections.abc import Mapping

from ..config.settings import Settings
from .arms import Arms, is_connection_setting


def choose_baselines(arms: Arms, conditions: Mapping[str, object]) -> dict[str, str | None]:
    """Returns each arm's baseline. That is the arm itself if it only serves as one, and None if none fits.

    `arms` has each arm's value of every setting that any of them sets. Two arms are compared only under equal
    `conditions`, which are the tokens that they read and the held-out tokens that they are scored on.
    """
    # A plain residual is the preferred baseline, wherever it is listed.
    order = sorted(arms, key=lambda name: (arms[name]["hc_kind"] != "residual", name != "residual"))
    groups = {name: {each: arms[each] for each in order if conditions[each] == conditions[name]} for name in arms}
    chosen = {name: _baseline_of(name, group) for name, group in groups.items()}
    return {name: baseline or (name if name in chosen.values() else None) for name, baseline in chosen.items()}


def _differences(one: Settings, other: Settings) -> set[str]:
    return {key for key in one.keys() | other.keys() if one.get(key) != other.get(key)}


def _twins(name: str, arms: Arms, also: str = "") -> list[str]:
    """Lists this arm, and those that differ from it in the connection alone or `also` in one setting."""
    return [each for each in arms if all(map(is_connection_setting, _differences(arms[name], arms[each]) - {also}))]


def _baseline_of(name: str, arms: Arms) -> str | None:
    apart = {each: _differences(arms[name], arms[each]) for each in arms}
    if len(twins := _twins(name, arms)) > 1:
        leading = [each for each in twins if arms[each]["hc_kind"] == arms[twins[0]]["hc_kind"]]
        return next((each for each in leading if apart[each] == {"hc_kind"}), twins[0])

    earlier = list(arms)[: list(arms).index(name)]
    same_connection = [each for each in arms if not any(map(is_connection_setting, apart[each]))]
    if candidates := [each for each in same_connection if each in earlier or len(_twins(each, arms)) > 1]:
        return min(candidates, key=lambda each: len(apart[each]))
    # Kinds may each have their own learning rate, as they do when the study tunes it.
    return next((each for each in _twins(name, arms, also="learning_rate") if each in earlier), None)
