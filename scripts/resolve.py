from pathlib import Path

from tokensweep.resolve.stage import resolve
from tokensweep.spec.settings import Settings
from tokensweep.sweep.entry import enter


def main(settings: str, *outputs: str) -> None:
    resolve(Settings.model_validate_json(settings), [Path(output) for output in outputs])


enter(main)
