"""Does to a run's files what a user might do from another terminal, and parts that need files or secrets."""

import os
import shutil
from pathlib import Path

import numpy as np
import torch

from tests.support.parts import Net, Points
from tests.support.runs import wait_for

HERE = "tests.support.meddling"


class Meddle:
    """Acts once on `path`, after the third update and the checkpoint before it, if `run` exists."""

    def __init__(self, run, path, how):
        self.run, self.path, self.how = Path(run), Path(path), how

    def after_update(self, model, progress, outcome):
        if progress.step == 2 and os.environ.get("RANK", "0") == "0" and self.run.exists():
            wait_for((self.run / "checkpoints/step_00000002").exists)
            wait_for(lambda: not any(self.run.glob("checkpoints/.*")))
            getattr(self, self.how)()

    def touch(self):
        self.path.touch()

    def chmod(self):
        self.path.chmod(0o440)

    def copy_over(self):
        shutil.copy(self.path, f"{self.path}.copy")
        Path(f"{self.path}.copy").replace(self.path)

    def flip(self):
        flip_a_bit(self.path)

    def remove(self):
        while self.path.exists():  # TensorBoard may add a file meanwhile.
            shutil.rmtree(self.path, ignore_errors=True)

    def rename(self):
        (self.path.parent / "elsewhere").mkdir()
        self.path.rename(self.path.parent / "elsewhere" / "renamed")

    def rename_and_reuse(self):
        self.rename()
        self.path.mkdir()


def meddling(run, path, how):
    """The keys of a run that saves at every step, and that `Meddle` acts on."""
    callback = f"{{_target_:{HERE}.Meddle,run:'{run}',path:'{path}',how:{how}}}"
    return [f"training.callbacks=[{callback}]", "checkpoint.every_steps=1"]


def flip_a_bit(path):
    """Changes the middle of a file, and keeps its size and its modification time."""
    content, status = bytearray(path.read_bytes()), path.stat()
    content[len(content) // 2] ^= 1
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def read_rows(path):
    for row in torch.from_numpy(np.load(path)).float():
        yield row[:3], row[3:]


def shards(folder, lengths, **options):
    """Writes `part-0.npy` and so on, and returns the config of their `Shards`."""
    for number, length in enumerate(lengths):
        np.save(folder / f"part-{number}.npy", np.random.default_rng(number).normal(size=(length, 5)))
    read = {"_target_": f"{HERE}.read_rows", "_partial_": True}
    return {"_target_": "runner.data.Shards", "files": f"{folder}/part-*.npy", "read": read, **options}


def guarded_points(api_key, count):
    if api_key != os.environ["EXPECTED"]:
        raise PermissionError(f"The key {api_key} is refused.")
    return Points(count)


def guarded_net(token):
    assert token == os.environ["EXPECTED"]
    return Net()
