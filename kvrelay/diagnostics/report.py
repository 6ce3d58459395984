"""What a benchmark run has found, and its text."""

from pathlib import Path
from typing import Self

from msgspec import Struct, json

from kvrelay.diagnostics.cases import CaseTiming, DoctorWorkload, Roofline, floor
from kvrelay.diagnostics.machine_checks import Finding
from model_engine.loader.config import load_spec

SYSTEMS = {
    "worker": "kvrelay worker",
    "cluster": "kvrelay over gRPC",
    "transformers": "transformers",
}


class StageResults(Struct):
    """A stage saves its results as it goes, so they survive if the stage is cut short."""

    findings: list[Finding] = []
    machine: Roofline | None = None
    timings: dict[str, CaseTiming] = {}  # by case

    @classmethod
    def load(cls, folder: Path, stage: str) -> Self:
        file = folder / f"{stage}.json"
        return json.decode(file.read_bytes(), type=cls) if file.exists() else cls()

    def save(self, folder: Path, stage: str) -> None:
        draft = folder / f"{stage}.partial"
        draft.write_bytes(json.encode(self))
        draft.replace(folder / f"{stage}.json")


class RooflineEntry(Struct):
    case: str
    system: str
    seconds: float
    share_of_floor: float | None  # the floor divided by `seconds`; None if no floor was measured


class RooflineTable(Struct):
    model: str
    machine: Roofline | None
    cases: list[str]
    figures: list[RooflineEntry]

    @classmethod
    def load(cls, folder: Path, workload: DoctorWorkload) -> Self:
        config, machine = load_spec(folder), StageResults.load(folder, "machine").machine
        figures = []
        for system in SYSTEMS:
            timings = StageResults.load(folder, system).timings
            for case in workload.cases:
                if timing := timings.get(case.name):
                    floor_s = machine and floor(case, timing.context, config, machine)
                    share = floor_s / timing.seconds if floor_s else None
                    figures.append(RooflineEntry(case.name, system, timing.seconds, share))
        return cls(workload.model, machine, [case.name for case in workload.cases], figures)

    def markdown(self) -> str:
        cells = {(entry.case, entry.system): _cell(entry) for entry in self.figures}
        rows = [
            [f"{self.model}'s shape, bfloat16", *SYSTEMS.values()],
            ["---"] * (1 + len(SYSTEMS)),
        ]
        rows += [[c, *(cells.get((c, s), "not measured") for s in SYSTEMS)] for c in self.cases]
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        if not (machine := self.machine):
            return table
        return (
            f"{table}\n\n{machine.name}: {machine.bandwidth / 1e9:,.0f} GB/s of memory, and"
            f" {machine.peak / 1e12:,.2f} TFLOP/s.\nDecode's floor is its bytes at the first rate,"
            " and prefill's is its operations at the second."
        )


def _cell(entry: RooflineEntry) -> str:
    text, share = f"{1e3 * entry.seconds:,.2f} ms", entry.share_of_floor
    return text if share is None else f"{text}, {share:.0%} of the floor's speed"
