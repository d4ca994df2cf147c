"""Kills a smoke run at 20 random moments, and compares its results with an unbroken run's.

Usage: crashes.py UNBROKEN_RUN_DIR, made by `iclaudit run --config=smoke` on this machine.
"""

import filecmp
import random
import subprocess
import sys
import tempfile
from pathlib import Path

KILLS = 20


def main(unbroken):
    moments, kills = random.Random(0), 0
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "iclaudit", "run", "--config=smoke", f"--workdir={folder}"]
        while True:
            try:
                # On a timeout this sends SIGKILL.
                patience = moments.uniform(1, 16) if kills < KILLS else None
                subprocess.run(command, timeout=patience, check=True, stdout=subprocess.DEVNULL)
                break
            except subprocess.TimeoutExpired:
                kills += 1
        names = sorted(
            {path.name for run in (unbroken, folder) for path in Path(run, "results").iterdir()}
        )
        same, *_ = filecmp.cmpfiles(
            Path(unbroken, "results"), Path(folder, "results"), names, shallow=False
        )
    print(f"After {kills} kills, {len(same)} of {len(names)} tables are equal byte for byte.")
    sys.exit(same != names or kills < KILLS)


if __name__ == "__main__":
    main(*sys.argv[1:])
