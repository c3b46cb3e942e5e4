"""Turns results into progress lines, Markdown tables and a chart."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import OVERHEAD_BOUND, Result


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def _cells(result: Result) -> list[str]:
    peer = result.fastest_peer
    return [
        result.name,
        str(result.threads),
        duration(result.ours),
        duration(result.floor),
        f"{duration(result.peers[peer])} {peer}" if peer else "-",
        f"{result.ratio:.2f}x" if result.ratio else "-",
        "met" if result.meets_goal else "MISSED" if peer else "-",
    ]


def line(result: Result) -> str:
    return "{:<48} {}t {:>10}  floor {:>10}  peer {:<32} {:>7} {}".format(*_cells(result))


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def _groups(results: Sequence[Result]) -> dict[tuple[str, int], list[Result]]:
    groups: dict[tuple[str, int], list[Result]] = {}
    for result in results:
        if result.peers:
            groups.setdefault((result.group, result.threads), []).append(result)
    order = list(dict.fromkeys(group for group, _ in groups))
    return dict(sorted(groups.items(), key=lambda item: (order.index(item[0][0]), item[0][1])))


def _comparable(results: Sequence[Result]) -> list[Result]:
    """Those whose ratio says something about the kernel rather than the cost of a call."""
    return [r for r in results if min(r.peers.values()) >= OVERHEAD_BOUND] or list(results)


def summary(results: Sequence[Result]) -> str:
    rows = []
    for (group, threads), members in _groups(results).items():
        comparable = _comparable(members)
        worst = min(comparable, key=lambda result: result.ratio or 0)
        rows.append(
            [
                group,
                str(threads),
                f"{sum(result.meets_goal for result in members)} of {len(members)}",
                f"{statistics.geometric_mean(r.ratio or 1 for r in comparable):.1f}x",
                f"{worst.ratio:.2f}x, {worst.name}",
            ]
        )
    return _table(["Group", "Threads", "Goal met", "Geometric mean", "Worst case"], rows)


def _chart(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    most = max(result.threads for result in results)
    groups = {name: members for (name, t), members in _groups(results).items() if t == most}
    figure = Figure(figsize=(8, 1.2 + 0.28 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for row, members in enumerate(groups.values()):
        ratios = [result.ratio or 1 for result in _comparable(members)]
        mean = statistics.geometric_mean(ratios)
        axes.plot([min(ratios), max(ratios)], [row, row], color="#9db8d9", linewidth=5)
        axes.plot(mean, row, "o", color="#1d4f91")
        axes.text(max(ratios) * 1.08, row, f"{mean:.1f}x", va="center", fontsize=9)
    axes.axvline(1, color="gray", linewidth=1)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.margins(x=0.1)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.invert_yaxis()
    axes.set_xlabel(f"Speed over the fastest peer on {most} threads: range and geometric mean")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def write(results: Sequence[Result], folder: Path) -> None:
    header = ["Case", "Threads", "Ours", "Floor", "Fastest peer", "Ratio", "Goal", "Left out"]
    rows = [
        [*_cells(result), "; ".join(f"{peer} {why}" for peer, why in result.left_out.items())]
        for result in results
    ]
    (folder / "results.md").write_text(f"{summary(results)}\n{_table(header, rows)}", "utf-8")
    print(f"\n{summary(results)}\nEvery row is in {folder / 'results.md'}")
    if any(result.peers for result in results):
        _chart(results, folder / "chart.svg")
