"""This machine, without a scheduler."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from tokensweep.launch.launcher import Launcher
from tokensweep.store.cache.locks import held
from tokensweep.store.jobs import Job, jobs_of
from tokensweep.store.layout import Run

# `plan` and `status` load this module, and need none of these.
if TYPE_CHECKING:
    from tokensweep.launch.allocation import Allocation
    from tokensweep.launch.checks.machine import Finding, Needs

# A guard gives its own tree 10 s.
_GRACE_S = 15


class LocalLauncher(Launcher):
    @contextlib.contextmanager
    def locked(self, job: Job) -> Iterator[None]:
        """Another run may be measuring: one of this folder, or one that has this machine as an SSH host."""
        from tokensweep.launch import host_lock

        who = host_lock.signed(f"process {os.getpid()}, run {job.run.folder.name}")
        with held(job.run.folder.parent / ".machine.lock"), contextlib.ExitStack() as taken:
            host_lock.wait_for("this machine", lambda: host_lock.take(taken, who, whole=False))
            yield

    def allocate(self, job: Job) -> Allocation:
        from tokensweep.launch.allocation import Allocation

        return Allocation(self.site)

    @staticmethod
    def cancel(run: Run, patience_s: float, say: Callable[[str], None]) -> list[str]:
        from tokensweep import marks

        if left := marks.of_run(run.folder):
            say(f"Ending the run's processes on this machine: {', '.join(str(one.pid) for one in left)}")
        left = marks.end(lambda: marks.of_run(run.folder), min(_GRACE_S, patience_s), patience_s)
        problems = [
            f"process {one.pid} has not ended. It is another user's, or stuck in a driver." for one in left
        ]
        # A job that never finished tearing down may have run on a machine that cannot be seen from here.
        for job in jobs_of(run):
            journal, cleared = job.journal(), job.folder / ".cleared"
            if journal.ended_s or not journal.hosts or cleared.exists() or any(job.folder.glob("*-intent")):
                continue
            if journal.hosts[0] != socket.gethostname():
                problems.append(
                    f"job {job.name} may have left processes on {journal.hosts[0]}. Run this command there; "
                    f"if that machine is gone, `touch {cleared}`."
                )
            elif not left:
                with contextlib.suppress(OSError):
                    cleared.touch()
        return problems

    def check(self, needs: Needs) -> Iterator[Finding]:
        from tokensweep.launch.allocation import Allocation
        from tokensweep.launch.checks.container import check_containers
        from tokensweep.launch.checks.driver import check_driver, installed_driver
        from tokensweep.launch.checks.machine import check_runtime

        yield (runtime := check_runtime(self.site, needs.runtime))
        started = needs.image_files if runtime.level == "ok" else {}
        yield from check_containers(Allocation(self.site), started)
        for image in (image for image in needs.image_envs if image not in started):
            yield from check_driver(image, needs.image_envs[image], self.site, installed_driver())
