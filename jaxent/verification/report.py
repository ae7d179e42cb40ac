"""What `verify` returns."""

import dataclasses

from jaxent._tables import Tabular
from jaxent.solvers.loop import Status


@dataclasses.dataclass(frozen=True)
class Link:
    """One claim, its largest error and the tolerance. The error is None where it does not apply."""

    claim: str
    error: float | None = None
    tolerance: float | None = None

    @property
    def ok(self) -> bool:
        return self.error is None or self.tolerance is None or self.error <= self.tolerance


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Tabular):
    """What `verify` found: `links` by name, and the `status` of the solve that some use."""

    links: dict[str, Link]
    status: Status

    @property
    def ok(self) -> bool:
        """Whether every link that applies holds."""
        return all(link.ok for link in self.links.values())

    def __bool__(self) -> bool:
        return self.ok

    def table(self) -> tuple[str, list[str], list[list[str]]]:
        rows = [
            [link.claim, "", "", "not applicable"]
            if link.error is None
            else [
                link.claim,
                f"{link.error:.1e}",
                f"{link.tolerance:.1e}",
                "ok" if link.ok else "FAILED",
            ]
            for link in self.links.values()
        ]
        failures = sum(not link.ok for link in self.links.values())
        verdict = f"{failures} of {len(rows)} links FAILED" if failures else "every link holds"
        return (
            f"Dual = maximum likelihood: {verdict} (solve: {self.status.name})",
            ["link", "error", "tolerance", ""],
            rows,
        )
