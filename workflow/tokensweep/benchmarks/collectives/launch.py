"""Starts a case's ranks on every node, and follows them until they end, fail or hang."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any

import msgspec

from tokensweep.benchmarks.collectives.ranks import MARK
from tokensweep.benchmarks.collectives.record import RECORD, Ladder, Step
from tokensweep.errors import Fault
from tokensweep.files import write_json
from tokensweep.launch.diagnosis import diagnose
from tokensweep.process import Supervised
from tokensweep.spec.collectives import TIMEOUTS, Case
from tokensweep.store.capture import Capture

_POLL_S = 0.1


def rank_settings(case: Case) -> dict[str, Any]:
    return case.model_dump(exclude={*TIMEOUTS, "kind", "phase", "image", "python", "env"})


class _Exit(msgspec.Struct):
    at_s: float
    rank: int
    code: int


class _Report(msgspec.Struct):
    """An empty one says that a rank is making progress."""

    step: Step | None = None
    versions: dict[str, str] = {}
    exit: _Exit | None = None


class _Node:
    """Parts a launcher's output into its reports and a readable log."""

    def __init__(self, launcher: Supervised, log: Path) -> None:
        self.launcher, self.log, self._offset = launcher, log, 0

    def reports(self) -> list[_Report]:
        with self.launcher.log.open("rb") as output:
            output.seek(self._offset)
            whole, end, _ = output.read().rpartition(b"\n")
        self._offset += len(whole + end)
        parts = [line.partition(MARK.encode()) for line in whole.splitlines()]
        with self.log.open("ab") as log:
            log.writelines(text + b"\n" for text, _, _ in parts if text)
        found = []
        for _, _, report in parts:
            # A rank that is killed leaves half a line. `derive` refuses a ladder with a gap.
            with contextlib.suppress(msgspec.DecodeError):
                found += [msgspec.json.decode(report, type=_Report)] if report else []
        return found


class RankLauncher:
    def __init__(self, capture: Capture, case: Case) -> None:
        self.capture, self.case = capture, case
        self.ladder = Ladder()
        self._nodes: list[_Node] = []
        self._exits: list[_Exit] = []

    def run(self) -> None:
        try:
            self._start()
            trouble = self._follow()
        finally:
            for node in self._nodes:
                node.launcher.ask_to_stop()
            for node in self._nodes:
                node.launcher.stop()
        # The ranks that were stopped just now are not to blame.
        exits = list(self._exits)
        self._listen()
        write_json(self.capture.folder / RECORD, self.ladder)
        if isinstance(trouble, _Node):
            raise self._failure(trouble, exits)
        if trouble:
            raise Fault("deadline", f"{trouble}. Each rank's stack is in {self._final(self._nodes[0].log)}.")

    def _start(self) -> None:
        case, assets, allocation = self.case, self.capture.assets, self.capture.allocation
        assert allocation
        addresses = [node.address for node in allocation.nodes]
        order = {"settings": rank_settings(case), "addresses": addresses, "port": allocation.free_port(0)}
        env = {"PYTHONUNBUFFERED": "1"}
        if compiled := assets.get("mount:compiled"):
            env["MORI_JIT_CACHE_DIR" if case.backend == "mori" else "EP_JIT_CACHE_DIR"] = compiled
        for node in range(case.nodes):
            name = f"node-{node}.log"
            launcher = allocation.start(
                [assets["python"], assets["mount:program"], json.dumps(order | {"node": node})],
                self.capture.scratch / name,
                node=node,
                env=env | case.env,
                gpus=range(case.ranks_per_node if case.device == "gpu" else 0),
                image=assets.get("image"),
            )
            self._nodes.append(_Node(launcher, self.capture.folder / name))

    def _listen(self) -> bool:
        reports = [report for node in self._nodes for report in node.reports()]
        for report in reports:
            self.ladder.versions |= report.versions
            if report.exit:
                self._exits.append(report.exit)
            if step := report.step:
                self.ladder.steps.append(step)
                if step.rank == 0:
                    self.capture.progress(f"{step.tokens} of up to {self.case.tokens[-1]} tokens per rank")
        return bool(reports)

    def _follow(self) -> _Node | str | None:
        """Returns the node that failed, or what the ranks hung in."""
        patience_s, key, heard_s = self.case.start_timeout, "start_timeout", time.monotonic()
        while True:
            codes = [node.launcher.poll() for node in self._nodes]
            if self._listen():
                patience_s, key, heard_s = self.case.stall_timeout, "stall_timeout", time.monotonic()
            if any(codes):
                return next(node for node, code in zip(self._nodes, codes, strict=True) if code)
            if None not in codes:
                return None
            if time.monotonic() - heard_s > patience_s:
                left = self.case.tokens[len(self.ladder.steps) // self.case.ep_size :]
                where = f"at {left[0]} tokens per rank" if left else "as they ended"
                return f"The ranks hung {where}, with no progress for {patience_s:g} s (`{key}`)"
            time.sleep(_POLL_S)

    def _final(self, log: Path) -> Path:
        """Where the log will be once the attempt is published."""
        return self.capture.folder.with_suffix("") / log.name

    def _failure(self, node: _Node, exits: list[_Exit]) -> Fault:
        event = f"The launcher of node {self._nodes.index(node)} exited with code {node.launcher.poll()}"
        if exits:
            # The others' errors follow from the first, and losing a peer kills no rank by a signal.
            first = min(exits, key=lambda exit: (exit.code > 0, exit.at_s))
            node = self._nodes[first.rank // self.case.ranks_per_node]
            how = (
                f"exited with code {first.code}" if first.code > 0 else f"was killed by signal {-first.code}"
            )
            event = f"Rank {first.rank} {how}"
        # Its remedies are about servers.
        told = diagnose(node.log)._replace(remedy="").tell(event, self._final(node.log))
        return Fault("rank_failed", told)
