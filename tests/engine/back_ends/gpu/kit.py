"""Running one kernel on a GPU, or on whatever stands in for one."""

import numpy as np
import pytest

from tests.engine.kernels import constants_for, dag_for
from tilewright.codegen.kernel import build_kernel
from tilewright.devices.gpu.bench import Staged
from tilewright.devices.gpu.driver import NoGpu, driver
from tilewright.devices.gpu.local import fitted_target
from tilewright.tensor.dtype import bytes_of


def local_target(api):
    try:
        driver(api)
    except NoGpu as error:
        pytest.skip("there is no NVIDIA GPU" if api == "cuda" else str(error).partition(":")[0])
    return fitted_target(api)


def run_on_gpu(workload, schedule, inputs, target):
    return run_built_on_gpu(target, build_kernel(workload, schedule, target, "kernel"), inputs)


def run_built_on_gpu(target, kernel, inputs):
    """The outputs in their logical shapes. Fails if the kernel reports an error, or writes where it should not."""
    dag = dag_for(kernel.workload, inputs)
    given = [t.storage.store(x) for t, x in zip(dag.inputs, inputs, strict=True) if not t.constant]
    poisoned = [np.full(tensor.bytes, 0xFF, np.uint8) for tensor in dag.outputs]
    outputs, fault = Staged(driver(target.gpu.api), kernel, given + constants_for(kernel, inputs), poisoned).run()
    assert not fault
    return [
        t.storage.restore(bytes_of(x).view(t.dtype.numpy), t.shape) for t, x in zip(dag.outputs, outputs, strict=True)
    ]
