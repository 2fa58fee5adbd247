"""The module in Chromium, in a page and in a worker."""

import shutil

import numpy as np
import pytest

from tests.engine.back_ends.web.chromium import in_chromium
from tests.small_models import assert_is_dense_of, dense_input


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_a_page_and_a_worker_get_the_right_outputs(package, tmp_path):
    folder, x = shutil.copytree(package, tmp_path / "site"), dense_input(3)
    run = f'[...(await (await import("./zoo.mjs")).load()).run({{ x: Float32Array.from({x.ravel().tolist()}) }}).y]'
    (folder / "worker.mjs").write_text(f"postMessage({run});")
    script = f"""
        const worker = new Worker("worker.mjs", {{ type: "module" }});
        const posted = new Promise((onmessage, onerror) => Object.assign(worker, {{ onmessage, onerror }}));
        const frame = Object.assign(document.createElement("iframe"), {{ src: "example.html" }});
        document.body.append(frame);
        const shown = () => frame.contentDocument.getElementById("log")?.textContent ?? "";
        while (!/passed|FAILED|Error/.test(shown())) await new Promise((resolve) => setTimeout(resolve, 50));
        export default [{run}, (await posted).data, shown()];
    """
    *outputs, shown = in_chromium(folder, script)
    for y in outputs:
        assert_is_dense_of(np.float32(y).reshape(3, 40), x)
    assert shown.startswith("y 3,40 0") and shown.endswith("\npassed\n")
