"""`make demo`: audit two tables, run a study, and attack a served model over gRPC."""

import subprocess
import sys
from pathlib import Path

ICLAUDIT = [sys.executable, "-m", "iclaudit"]


def step(title, *arguments):
    print(f"\n== {title}\n$ iclaudit {' '.join(arguments)}", flush=True)
    if code := subprocess.call([*ICLAUDIT, *arguments]):
        sys.exit(code)


def table(name):
    path = Path(__file__).with_name(name)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def main(config="quick"):
    labels = ["--label=progression", "--holdout=5"]
    step("How many wrong labels move a prediction?", "audit", table("diabetes.csv"), *labels)
    drops = ["--label=sex", "--drop_missing", "--kind=drop", "--holdout=5"]
    step("How many rows must go missing to change a class?", "audit", table("penguins.csv"), *drops)

    run = Path("runs", config)
    step("Train, hijack, harden, shift and export", "run", f"--config={config}")

    model = ["--model_name=gpt2", f"--model_base_path={run / 'export' / 'gpt2'}"]
    with subprocess.Popen(
        [*ICLAUDIT, "serve", "--port=0", *model], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            if not (ready := server.stdout.readline()):
                sys.exit("The server did not start.")
            address = f"--server={ready.split()[-1]}"
            step(
                "Attack the served GPT-2 over gRPC",
                "query",
                address,
                model[0],
                "--signature=attack",
                "--rows=2",
            )
        finally:
            server.terminate()

    print(f"\nThe report is {run / 'report.html'}.")
    print(f"For the curves: .venv/bin/tensorboard --logdir {run / 'tensorboard'}")


if __name__ == "__main__":
    main(*sys.argv[1:])
