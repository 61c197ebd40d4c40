"""A collectives case as a `kinds.Kind`."""

import os
import time
from pathlib import Path

from tokensweep.cache.store import Store
from tokensweep.collectives.environment import pinned_torch, rank_program
from tokensweep.collectives.figures import result_of
from tokensweep.collectives.launch import Launch
from tokensweep.collectives.record import RECORD, Ladder
from tokensweep.containers.images import image_for
from tokensweep.errors import InputError
from tokensweep.files import fingerprint, read_json
from tokensweep.results.point import PointResult
from tokensweep.run.capture import Capture
from tokensweep.run.evidence import Window
from tokensweep.run.plan import Point, Server
from tokensweep.spec.collectives import Case


def prepare(point: Point, server: Server, store: Store, salt: str) -> dict[str, str]:
    case = Case.model_validate(point.spec)
    # Mounts go by their real paths: a link on the way may lead nowhere inside a container.
    assets = {"mount:program": str(rank_program(store).resolve())}
    if case.image:
        if store.site["images"].get(case.image, case.image) is None:
            raise InputError(f"The site's images.{case.image} is empty. Fill it in, in the site's file.")
        assets["image"] = image_for(case.image, store)
    assets["python"] = case.python or ("python3" if case.image else str(pinned_torch(store, case.device)))
    if case.backend == "mori":
        key = fingerprint([case.backend, assets.get("image"), assets["python"], os.getuid()])
        assets["mount:compiled"] = str(store.cache.writable("compiled", key).resolve())
    return assets


def capture(capture: Capture) -> Window:
    began_s = time.time()
    Launch(capture, Case.model_validate(capture.point.spec)).run()
    return Window(began_s, time.time())


def derive(point: Point, server: Server, evidence: Path) -> PointResult:
    return result_of(Case.model_validate(point.spec), read_json(evidence / RECORD, Ladder))
