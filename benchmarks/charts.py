"""The charts of speeds in the docs."""

from pathlib import Path

from matplotlib.figure import Figure

_BAR_GROUP = 0.8


def draw_speeds(
    speeds: dict[str, dict[tuple, float | None]], path: Path, label: str = "{}"
) -> None:
    """`speeds` has a row for each model, by peer and setting. Each peer gets a panel."""
    columns = list(next(iter(speeds.values())))
    peers, settings = (list(dict.fromkeys(part)) for part in zip(*columns, strict=True))
    figure = Figure(figsize=(8.5, 1.2 + 0.3 * len(speeds)), layout="constrained")
    panels = figure.subplots(1, len(peers), sharex=True, sharey=True, squeeze=False)[0]
    height = _BAR_GROUP / len(settings)
    for panel, peer in zip(panels, peers, strict=True):
        for number, setting in enumerate(settings):
            places = [row + (number + 0.5) * height - _BAR_GROUP / 2 for row in range(len(speeds))]
            lengths = [row[peer, setting] or 0 for row in speeds.values()]
            panel.barh(places, lengths, height, label=label.format(setting))
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_xlabel(f"lockstep's speed over {peer}'s")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(speeds)), list(speeds))
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    figure.savefig(path)
