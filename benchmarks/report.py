"""The one table format. Tables go to stdout, and all else to stderr."""

import sys

import jax

COLUMNS = "Workload | jaxent | First call | Error | Peak memory | Fastest peer | Its time | Ratio"
WIDTH = COLUMNS.count("|") + 1


def heading(title):
    names = COLUMNS if jax.default_backend() == "cpu" else COLUMNS.replace("Peak", "Peak host")
    print(f"\n## {title}\n\n| {names} |\n{'|---' * WIDTH}|", flush=True)


def row(*cells):
    print("|", " | ".join([*cells, *[""] * (WIDTH - len(cells))]), "|", flush=True)


def note(text):
    print(f"  {text}", file=sys.stderr, flush=True)


def seconds(value):
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if value >= 0.9995 * size:
            return f"{value / size:.3g} {unit}"
    return f"{value * 1e6:.3g} µs"


def mebibytes(value):
    if value is None:
        return ""
    return "< 1 MiB" if value < 2**20 else f"{value / 2**20:,.0f} MiB"


def factor(value):
    return f"{value:,.0f}×" if value >= 9.95 else f"{value:.1f}×" if value >= 1 else f"{value:.2g}×"
