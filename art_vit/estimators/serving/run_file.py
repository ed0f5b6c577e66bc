"""A script that runs an exported file as a server would: in a new process, without this package, with no seed set.

Its arguments are the file, an .npz of batches, the .npz to write the answers to, and the number of threads.
"""

import os
import sys
from collections.abc import Callable

import numpy as np


def _opened(path: str, threads: int) -> Callable[[np.ndarray], np.ndarray]:
    if path.endswith(".onnx"):
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda x: session.run(None, {"pixels": x})[0]
    import torch

    torch.set_num_threads(threads)
    module = torch.export.load(path).module()
    return lambda x: torch.no_grad()(module)(torch.from_numpy(x)).numpy()


if __name__ == "__main__":
    file, questions, answers, threads = sys.argv[1:]
    run = _opened(file, int(threads))
    with np.load(questions) as batches:
        np.savez(answers, *(run(batch) for batch in batches.values()))
