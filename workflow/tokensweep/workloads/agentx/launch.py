"""Starts agentx-harness, in its own environment: `python launch.py KEY_VARIABLE ARGUMENTS...`.

Its flags are its only way to take an API key. Added here, the key is on no process's command line.
"""

import os
import sys

if __name__ == "__main__":
    from aiperf.cli import app

    key = os.environ.pop(sys.argv.pop(1), None)
    app([*sys.argv[1:], *([f"--api-key={key}"] if key else [])])
