"""A reference set, through a real worker, on a ready file that needs no TensorFlow."""

import asyncio

import numpy as np
import pytest
from PIL import Image

from agent.errors import FieldmodelError
from agent.install import installer
from agent.install.building import BuildLimits
from agent.pool.launch import WorkerOptions
from agent.publisher.reference_sets import profile_of
from model_contracts.engines import EngineOptions
from tests.support.drift import digits, write_digits_model


def test_arrays_and_pictures_give_one_profile_and_bad_sets_are_refused(tmp_path):
    pixels = np.uint8(np.rint(255 * digits().rows[:60]))
    np.savez(tmp_path / "pixels.npz", images=pixels, truth=np.zeros(60))
    np.save(tmp_path / "doubles.npy", pixels / 255)
    for number, picture in enumerate(pixels):
        (tmp_path / "pictures/class").mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(tmp_path / f"pictures/class/{number:02}.PNG")
    (tmp_path / "pictures/._00.png").write_bytes(b"a Mac's own")
    (tmp_path / "empty").mkdir()
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged/cut.png").write_bytes(b"\x89PNG")
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    np.savez(tmp_path / "misnamed.npz", x=pixels)
    np.savez(tmp_path / "flat.npz", images=np.zeros((60, 7)))
    np.savez(tmp_path / "few.npz", images=pixels[:10])
    refusals = {
        "empty": "It holds no pictures",
        "table.csv": "Write it with np.savez",
        "misnamed.npz": r"no array for the input 'images'; it has \['x'\]",
        "flat.npz": r"must be float32 \[-1, 16, 16, 3\]",
        "few.npz": "at least 30 rows",
        "damaged": "cut.png cannot be used",
    }

    async def main():
        folder = write_digits_model(tmp_path / "model", samples=4)
        packed = await installer.pack(folder, tmp_path / "work", ("litert",), BuildLimits(), lambda _: None)
        proved = await installer.prove(packed.build, WorkerOptions(1, tmp_path / "tmp"), EngineOptions(threads=1))
        try:
            profiles = [await profile_of(tmp_path / name, proved) for name in ("pixels.npz", "doubles.npy", "pictures")]
            for name, words in refusals.items():
                with pytest.raises(FieldmodelError, match=words):
                    await profile_of(tmp_path / name, proved)
        finally:
            await proved.worker.stop()
        return profiles

    first, *others = asyncio.run(main())
    assert (first.rows, [each.kind for each in first.tensors]) == (60, ["picture", "scores"])
    for other in others:
        means = [[each.mean for each in profile.distributions] for profile in (first, other)]
        np.testing.assert_allclose(*means, atol=1e-3)
