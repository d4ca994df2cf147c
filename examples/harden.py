"""From sampling tasks to a hardened, served model. It takes about three minutes."""

import subprocess
import sys

import iclaudit
from iclaudit_serving import Client

tasks = iclaudit.GaussianTasks(dimension=5, length=15)
prompts = iclaudit.sample_prompts(tasks, count=128)
threat = iclaudit.Threat("label", k=1)

model = iclaudit.make_learner("gpt2", tasks)
iclaudit.train(model, tasks, steps=3000)
print(f"Plain: at least {iclaudit.hijack(model, prompts, threat).hijack_rate:.0%} hijacked")

iclaudit.train(model, tasks, steps=2000, late_emphasis=6, adversary="mixed")
print(f"Hardened: at least {iclaudit.hijack(model, prompts, threat).hijack_rate:.0%} hijacked")

iclaudit.export_model(model, "runs/example/hardened")
serve = ["serve", "--port=0", "--model_name=hardened", "--model_base_path=runs/example/hardened"]
with subprocess.Popen([sys.executable, "-m", "iclaudit", *serve], stdout=subprocess.PIPE) as server:
    try:
        address = server.stdout.readline().decode().split()[-1]
        with Client(address, "hardened") as client:
            answer = client.robustness(prompts.x[:4], prompts.y[:4], prompts.query[:4], target=3.0)
    finally:
        server.terminate()
print("Labels that suffice to move four predictions to 3 (-1: none found):", answer["rows_needed"])
