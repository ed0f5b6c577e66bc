"""A script that runs an exported file as a server would: in a new process, without this package, with no seed set.

Its arguments are the file's suffix and the number of threads. It reads an .npz with the file's bytes and then the
batches from its standard input, and writes an .npz of answers to its standard output.
"""

import contextlib
import io
import os
import sys
from collections.abc import Callable

import numpy as np


def _opened(content: bytes, suffix: str, threads: int) -> Callable[[np.ndarray], np.ndarray]:
    if suffix == ".onnx":
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        return lambda x: session.run(None, {"pixels": x})[0]
    import torch

    torch.set_num_threads(threads)
    module = torch.export.load(io.BytesIO(content)).module()
    return lambda x: torch.no_grad()(module)(torch.from_numpy(x)).numpy()


if __name__ == "__main__":
    suffix, threads = sys.argv[1:]
    content, *batches = np.load(io.BytesIO(sys.stdin.buffer.read())).values()
    answers = io.BytesIO()
    with contextlib.redirect_stdout(sys.stderr):
        np.savez(answers, *map(_opened(content.tobytes(), suffix, int(threads)), batches))
    sys.stdout.buffer.write(answers.getbuffer())
