"""The manual's queries with curl and with the stock stubs, as they are printed."""

import json
import re
import subprocess

import numpy as np
import tensorflow as tf

from support import ROOT, serving


def test_curl_and_the_stubs_get_one_answer(smoke):
    page = (ROOT / "docs" / "serving.md").read_text()
    manual = page.split("## Call the server without iclaudit")[1]
    predict, attack, program, *_ = re.findall(r"```\w+\n(.*?)```", manual, re.S)
    model = ("--model_name=gpt2", f"--model_base_path={smoke}/export/gpt2")
    names = {}
    with serving(*model, "--noenable_model_warmup") as server:

        def outputs_of(curl):
            curl = curl.replace("http://localhost:8501", f"--noproxy '*' {server.url}")
            return json.loads(subprocess.check_output(["bash", "-c", curl]))["outputs"]

        prediction, answer = outputs_of(predict), outputs_of(attack)
        exec(program.replace("localhost:8500", server.address), names)
    np.testing.assert_allclose(prediction, answer["clean_prediction"], atol=1e-4)
    assert np.sum(np.array(answer["y_adv"]) != [1, 2, 3]) == 1
    np.testing.assert_allclose(
        tf.make_ndarray(names["reply"].outputs["y_adv"]), answer["y_adv"], 1e-5
    )
