import datetime
import json
import os
import pickle
import uuid
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import safetensors
import safetensors.numpy

import jaxml
from jaxml import cofi, gaussian, gda, linear, svm
from jaxml._core.saved import BY_NAME
from jaxml._saving._file import _checksum
from tests import saved
from tests.support import assert_close, classification

FILES = sorted(Path(saved.__file__).parent.glob("v*/*.safetensors"))
X, Y = classification(30, 2)


@pytest.fixture
def file(tmp_path):
    jaxml.save(tmp_path / "model.safetensors", gaussian.fit(X))
    return tmp_path / "model.safetensors"


def metadata(file):
    with safetensors.safe_open(file, "numpy") as opened:
        return opened.metadata()


def rewrite(file, **changes):
    tensors, entries = safetensors.numpy.load_file(file), metadata(file) | changes
    safetensors.numpy.save_file(tensors, file, entries | {"crc32": _checksum(entries["model"], tensors)})


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_files_of_every_version_give_their_answers(file):
    expected = json.loads((file.parent / "answers.json").read_text())[file.stem]
    for found, kept in zip(saved.answers(file.stem, jaxml.load(file)), expected, strict=True):
        assert found == (kept if isinstance(kept[0], str) else pytest.approx(kept, rel=1e-4, abs=1e-4))


def test_every_type_that_can_be_saved_is_in_a_kept_file():
    text = "".join(metadata(file)["model"] for file in FILES)
    assert [name for name in BY_NAME if f'"{name}"' not in text] == []


@pytest.mark.parametrize(
    "labels",
    [
        ["", "naïve\n"],
        [False, True],
        [0.1, 2**40 + 0.5],
        [2**70, 2**71],
        [b"a", b"\xff"],
        np.array(["2020-01-01", "2021-01-01"], "M8[ns]"),
        pd.to_datetime(["2020-01-01", "2021-01-01"], utc=True),
        [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)],
    ],
    ids=str,
)
def test_labels_and_names_come_back_exactly(labels, file):
    frame = pd.DataFrame(X, columns=[("a", 1), 2.5])
    model = gda.fit(frame, [labels[i] for i in Y])
    jaxml.save(file, model)
    assert jaxml.load(file).feature_names == (("a", 1), 2.5)
    np.testing.assert_array_equal(jaxml.load(file).predict(frame), model.predict(frame), strict=True)


def test_float64_is_kept_or_its_loss_is_said(file):
    with jax.enable_x64():
        jaxml.save(file, model := linear.fit(X.astype(float), Y))
        assert_close(jaxml.load(file), model, 0)
    with pytest.warns(jaxml.PrecisionWarning, match="float64"):
        assert_close(jaxml.load(file).predict(X), linear.fit(X, Y).predict(X), 1e-5)


def test_a_save_that_fails_leaves_the_old_file_whole(file, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    before = file.read_bytes()
    refused = [
        (svm.fit(X, Y, kernel=lambda a, b: a @ b.T), "callable kernel"),
        (jaxml.chain(jnp.tanh, linear.fit)(X, Y), "tanh"),
        (X, "fitted model"),
    ]
    for model, message in refused:
        with pytest.raises(TypeError, match=message):
            jaxml.save(file, model)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        jaxml.save(file, linear.fit(X, Y))
    assert file.read_bytes() == before
    assert list(file.parent.iterdir()) == [file]


def test_cut_damaged_and_foreign_files_are_named(file):
    whole = file.read_bytes()
    contents = [whole[:size] for size in range(0, len(whole), 37)]
    contents += [whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :] for place in range(0, len(whole), 7)]
    contents += [pickle.dumps(gaussian.fit(X)), safetensors.numpy.save({"weights": X}), b"a,b\n1,2\n"]
    for content in contents:
        file.write_bytes(content)
        with pytest.raises(ValueError, match=r"model\.safetensors"):
            jaxml.load(file)
    with pytest.raises(FileNotFoundError, match="absent"):
        jaxml.load(file.with_name("absent"))


def test_a_newer_file_asks_for_an_upgrade(file):
    rewrite(file, format_version="4")
    with pytest.raises(ValueError, match=r"model\.safetensors has format version 4.*Upgrade"):
        jaxml.load(file)


def test_a_file_cannot_name_code_to_run(file):
    rewrite(file, model=json.dumps({"type": "builtins.print", "fields": {"end": "ran"}}))
    with pytest.raises(ValueError, match="does not describe a model"):
        jaxml.load(file)


def test_ids_that_are_objects_take_no_room_in_the_header(file):
    users = [uuid.UUID(int=i) for i in range(3000)]
    model = cofi.fit(
        cofi.Ratings.from_triples(users, np.arange(3000) % 7, np.arange(3000) % 5), 1, l2=0.1, max_steps=1, tol=0
    )
    jaxml.save(file, model)
    assert len(metadata(file)["model"]) < 2000
    assert jaxml.load(file).user_ids.tolist() == users


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_a_named_pipe_is_written_to_and_not_replaced(file):
    os.mkfifo(pipe := file.with_name("pipe"))
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    jaxml.save(pipe, gaussian.fit(X))
    file.write_bytes(os.read(reader, 2**16))
    os.close(reader)
    assert pipe.is_fifo()
    assert_close(jaxml.load(file).mean, X.mean(axis=0), 1e-5)
