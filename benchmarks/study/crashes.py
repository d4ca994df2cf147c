"""Kills a smoke run at 20 random moments, and compares its results with an unbroken run's.

Usage: crashes.py UNBROKEN_RUN_DIR, made by `iclaudit run --config=smoke` on this machine.
"""

import filecmp
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KILLS = 20
LONGEST_DELAY_SECONDS = 10


def finished_jobs(run):
    stages = (stage for stage in Path(run).glob("jobs/*/") if stage.name != "unfinished")
    return sum(1 for stage in stages for _ in stage.rglob("record.json"))


def main(unbroken):
    # Moments follow the run's progress: by the clock alone, most would fall in its first job.
    moments, kills = random.Random(0), 0
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "iclaudit", "run", "--config=smoke", f"--workdir={folder}"]
        for jobs in sorted(moments.sample(range(finished_jobs(unbroken)), KILLS)):
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
                while run.poll() is None and finished_jobs(folder) < jobs:
                    time.sleep(0.2)
                time.sleep(moments.uniform(0, LONGEST_DELAY_SECONDS))
                kills += run.poll() is None
                run.kill()
            print(f"Kill {kills} left {finished_jobs(folder)} jobs finished.", flush=True)
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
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
