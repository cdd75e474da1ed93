"""The medians as bars: on the terminal, and in a file for the docs."""

WIDTH = 40


def show(title, medians, base):
    print(f"\n{title}")
    for name, seconds in medians.items():
        bar = "█" * max(1, round(WIDTH * seconds / max(medians.values())))
        print(f"  {name:<24}{seconds:9.3f} s {seconds / medians[base]:6.2f}x  {bar}", flush=True)


def save(path, results):
    """`results` has the medians by title."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    heights = [len(medians) + 0.6 for medians in results.values()]
    with rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "perdure"}):
        figure = Figure((7.5, sum(heights) * 0.3), layout="constrained")
        panels = figure.subplots(len(results), height_ratios=heights, squeeze=False)[:, 0]
        for panel, (title, medians) in zip(panels, results.items(), strict=True):
            colours = ["#4f46e5" if name.startswith("Perdure") else "#b4b8c2" for name in medians]
            bars = panel.barh(list(medians), list(medians.values()), color=colours)
            panel.bar_label(bars, [f"{each:.2f} s" for each in medians.values()], padding=4)
            panel.set_title(title, loc="left", fontweight="bold", fontsize=10)
            panel.set(xticks=[], xlim=(0, max(medians.values()) * 1.12))
            panel.tick_params(length=0)
            panel.invert_yaxis()
            panel.spines[:].set_visible(False)
        figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)
