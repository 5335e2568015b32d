import gzip
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxba
from jaxba import synthetic
from jaxba.edges.formats import bal
from jaxba.edges.io import files
from tests import reference

# A quarter turn about z takes the point to (-2, 1, -5), and the translation to (-1, 2, -4). So x, y = -0.25, 0.5,
# the gain is 100 (1 + 0.16 * 0.3125) = 105, and the projection is (-26.25, 52.5), with y up.
TEXT = "1 1 1\n0 0 -26.0 52.0\n0\n0\n1.5707963267948966\n1\n1\n1\n100\n0.16\n0\n1\n2\n-5\n"


def load(tmp_path, content, name="scene.txt"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return jaxba.load(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace(" ", "\t").replace("\n", "  \n\n").strip(),
        TEXT.replace("100", "+1.0E+002").replace("0.16", ".16"),
    ],
)
@pytest.mark.parametrize("block", [7, 2**22])
def test_an_off_axis_point_however_the_text_was_saved(tmp_path, monkeypatch, content, block):
    monkeypatch.setattr(files, "_BLOCK", block)
    scene = load(tmp_path, content, "é scene.TXT")
    assert_allclose(scene.residuals(), [[-0.25, -0.5]], atol=1e-12)
    assert_allclose(scene.depths(), [4])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: the header of three counts"),
        (TEXT[:-5], "line 12: the file ends after 17 of the 19 numbers"),
        (TEXT + "\n7\n", "line 16: there are more numbers"),
        ("1 1 1000000000000\n0 0 1 1\n", "line 1: the header must be three counts"),
        ("1 1 100000000\n0 0 1 1\n", "line 2: the file ends after"),
        (TEXT.replace("0.16", "0,16"), "line 10: '0,16' is not a number; numbers need a decimal point"),
        (TEXT.replace("100", "1x0"), "line 9: '1x0' is not a number"),
        (TEXT.replace("100", "nan"), "line 9: nan is not a finite number"),
        (TEXT.replace("0 0 -26", "0 1 -26"), "line 2: point index 1 is not a whole number from 0 to 0"),
        (TEXT.replace("0 0 -26", "0.5 0 -26"), "line 2: camera index 0.5"),
        (TEXT.encode("utf-16"), "not UTF-8 text"),
    ],
)
def test_bad_files_name_file_line_and_cause(tmp_path, content, message):
    with pytest.raises(jaxba.FileError, match=f"scene.txt.*{message}"):
        load(tmp_path, content)


def test_missing_broken_and_oversized_files(tmp_path, monkeypatch):
    with pytest.raises(jaxba.FileError, match="No such file"):
        jaxba.load(tmp_path / "absent.txt")
    with pytest.raises(jaxba.FileError, match="ended before"):
        load(tmp_path, gzip.compress(TEXT.encode())[:-9], "scene.gz")
    monkeypatch.setattr(files, "MAX_BYTES", 2**20)
    with pytest.raises(jaxba.FileError, match="larger than the limit"):
        load(tmp_path, gzip.compress(b" " * 2**23), "scene.gz")


@given(st.integers(0, len(TEXT)), st.binary(max_size=4), st.integers(0, 3))
def test_damaged_files_load_or_raise_our_error(tmp_path_factory, place, junk, removed):
    try:
        scene = load(tmp_path_factory.mktemp("fuzz"), TEXT.encode()[:place] + junk + TEXT.encode()[place + removed :])
    except jaxba.FileError as error:
        assert "scene.txt" in str(error)
    else:
        assert np.isfinite(scene.points).all()


@pytest.mark.parametrize("name", ["a.txt", "a.txt.bz2", "a.GZ"])
@pytest.mark.parametrize("shift", [0, 6374919.123])
def test_round_trip(tmp_path, name, shift):
    scene = reference.transformed(synthetic.collection(6, 50)[0], shift=(shift, 0, 0))
    jaxba.save(scene, tmp_path / name)
    loaded = jaxba.load(tmp_path / name)
    assert_allclose(loaded.residuals(), scene.residuals(), atol=1e-6)
    assert_array_equal(loaded.points, scene.points)
    assert_array_equal(loaded.extrinsics[..., 3], scene.extrinsics[..., 3])
    assert_array_equal(loaded.distortion, scene.distortion)
    jaxba.save(loaded, tmp_path / name)
    assert_array_equal(jaxba.load(tmp_path / name).pixels, loaded.pixels)


def test_what_bal_cannot_hold_is_refused(tmp_path):
    scene, _ = synthetic.tracks(3, 5)
    with pytest.raises(jaxba.FileError, match="one focal length"):
        jaxba.save(scene.replace(intrinsics=scene.intrinsics * [[1], [1.1], [1]]), tmp_path / "a.txt")
    with pytest.raises(jaxba.FileError, match="cannot hold weights"):
        jaxba.save(scene.replace(weights=np.full((3, 5), 2.0)), tmp_path / "a.txt")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch, failure):
    def fail(*_):
        raise failure

    scene = load(tmp_path, TEXT)
    monkeypatch.setattr(bal, "write_table", fail)
    with pytest.raises((jaxba.FileError, KeyboardInterrupt)):
        jaxba.save(scene, tmp_path / "scene.txt")
    assert os.listdir(tmp_path) == ["scene.txt"]
    assert (tmp_path / "scene.txt").read_text() == TEXT
