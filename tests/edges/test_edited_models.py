"""Reconstructions as other tools export them, and as scripts leave them."""

import sqlite3

import numpy as np
import pycolmap
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxba
from jaxba import synthetic
from tests import reference

TRUTH = synthetic.collection(8, 400, track_length=6, model="SIMPLE_PINHOLE")[1]
CENTER = np.array([800.0, 600])
CENTRED = TRUTH.pixels - TRUTH.calibration[TRUTH.image_index, 2:4]
NAMES = [f"images/photo {i}.jpg" for i in range(8)]


def words(*values):
    return " ".join(map(str, values))


def views(pixels, separator):
    for j, point in enumerate(TRUTH.points):
        rows = np.flatnonzero(TRUTH.point_index == j)
        listed = (words(TRUTH.image_index[k], k, *pixels[k]) for k in rows)
        yield separator.join([words(*point), "9 9 9", words(len(rows), *listed)])


def nvm(folder, pixels, header="NVM_V3", poses=TRUTH.extrinsics, focals=TRUTH.calibration[:, 0]):
    cameras = zip(focals, jaxba.so3.to_quaternion(poses[..., :3]), reference.centers(poses))
    lines = [words(f"{i}.jpg", f, *q, *x, 0, 0) for i, (f, q, x) in enumerate(cameras)]
    (folder / "a.nvm").write_text("\n".join([header, "8", *lines, "400", *views(pixels, " ")]))
    return jaxba.load(folder / "a.nvm")


def bundler(path, pixels=CENTRED * (1, -1), unregistered=()):
    lines = ["# Bundle file v0.3", "8 400"]
    for i, pose in enumerate(np.diag([1, -1, -1]) @ TRUTH.extrinsics):
        rows = [[TRUTH.calibration[i, 0], 0, 0], *pose[:, :3], pose[:, 3]]
        lines += ["0 0 0"] * 5 if i in unregistered else [words(*row) for row in rows]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join([*lines, *views(pixels, "\n")]))
    return jaxba.load(path)


@pytest.mark.parametrize("step", [0, 0.5, 2, 40])
def test_nvm_images_keep_their_own_principal_points(tmp_path, step):
    centers = CENTER + step * (np.arange(8) // 2)[:, None]
    assert_array_equal(nvm(tmp_path, CENTRED + centers[TRUTH.image_index]).calibration[:, 2:4], centers)


def test_a_refined_principal_point_is_not_rounded(tmp_path):
    assert_allclose(nvm(tmp_path, CENTRED + CENTER + 0.25).calibration[:, 2:4] - CENTER, 0.25, atol=0.05)


def test_errors_of_the_poses_do_not_become_principal_points(tmp_path):
    poses = reference.move_poses(TRUTH.extrinsics, np.random.default_rng(0).normal(0, 2e-3, (8, 6)))
    centers = nvm(tmp_path, CENTRED + CENTER, poses=poses).calibration[:, 2:4]
    assert len(np.unique(centers, axis=0)) == 1
    assert_allclose(centers[0], CENTER, atol=3)


@pytest.mark.parametrize(("shift", "aspect", "applied"), [(0, 1, 1), (1, 1, 1), (0, 1.02, 1), (0, 1.02, 1.02)])
def test_nvm_with_a_fixed_calibration(tmp_path, shift, aspect, applied):
    plain = TRUTH.replace(
        intrinsics=np.tile(np.diag([1000.0, 1000 * applied, 1]), (8, 1, 1)), model="PINHOLE", distortion=None
    )
    pixels = plain.pixels + plain.residuals() + shift * CENTER
    scene = nvm(tmp_path, pixels, f"NVM_V3 FixedK 1000 800 {1000 * aspect} 600 0", focals=[1000] * 8)
    assert_allclose(scene.calibration[:, :4], [[1000, 1000 * applied, 800, 600]])
    assert_allclose(scene.residuals(), 0, atol=1e-9)
    jaxba.save(scene, f"{tmp_path}/model/")
    assert [x.principal_point_x for x in pycolmap.Reconstruction(tmp_path / "model").cameras.values()] == [800]

    refined = scene.replace(intrinsics=scene.intrinsics * [[1.001], [1.001], [1]])
    jaxba.save(refined, tmp_path / "b.nvm")
    header = (tmp_path / "b.nvm").read_text().split()[:7]
    assert_allclose(np.float64(header[2:]), 1.001 * np.array([1000, 800, 1000 * aspect, 600, 0]))
    assert_allclose(jaxba.load(tmp_path / "b.nvm").residuals(), refined.residuals(), atol=1e-9)


def test_a_calibration_that_the_cameras_contradict_is_not_written_again(tmp_path):
    scene = nvm(tmp_path, CENTRED, "NVM_V3 FixedK 1000 800 1000 600")
    jaxba.save(scene, tmp_path / "b.nvm")
    assert (tmp_path / "b.nvm").read_text().startswith("NVM_V3\n")
    for each in scene, jaxba.load(tmp_path / "b.nvm"):
        assert reference.cost(each) == pytest.approx(reference.cost(TRUTH))


@pytest.mark.parametrize("y", [1, -1], ids=["upper", "lower"])
def test_bundler_with_pixels_from_the_corner(tmp_path, y):
    scene = bundler(tmp_path / "a.out", CENTRED * (1, y) + CENTER)
    assert_array_equal(scene.calibration[:, 2:4], [CENTER] * 8)
    jaxba.save(scene, tmp_path / "b.out")
    for each in scene, jaxba.load(tmp_path / "b.out"):
        assert reference.cost(each) == pytest.approx(reference.cost(TRUTH))
    with pytest.raises(jaxba.FileError, match="corner"):
        bundler(tmp_path / "c.out", CENTRED[::-1] + CENTER)


def test_views_of_an_unregistered_camera_do_not_count(tmp_path):
    scene = bundler(tmp_path / "a.out", unregistered=[2])
    assert reference.cost(scene) == pytest.approx(reference.cost(TRUTH.replace(mask=TRUTH.image_index != 2)))


@pytest.mark.parametrize(
    ("out", "listed"),
    [
        ("a.out", "list.txt"),
        ("bundle/bundle.out", "list.txt"),
        ("x.bundle.out", "x.list.txt"),
        ("bundle.rd.out", "list.rd.txt"),
    ],
)
def test_bundlers_list_gives_the_names(tmp_path, out, listed):
    lines = [f"{name} 0 1.2e3" if i % 2 else name for i, name in enumerate(NAMES)]
    (tmp_path / "list.txt").write_text("other.jpg\n" * 8)
    (tmp_path / listed).write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    scene = bundler(tmp_path / out)
    jaxba.save(scene, f"{tmp_path}/model/")
    assert sorted(image.name for image in pycolmap.Reconstruction(tmp_path / "model").images.values()) == NAMES
    jaxba.save(scene, tmp_path / "new/b.out")
    assert (tmp_path / "new/list.txt").read_text().splitlines() == lines


def test_another_reconstructions_list_is_neither_used_nor_replaced(tmp_path):
    (tmp_path / "list.txt").write_text("mine.jpg\n")
    scene = bundler(tmp_path / "a.out")
    assert scene.catalog.image_names is None
    names = (*NAMES[1:], "odd 0 5")
    jaxba.save(scene.replace(image_names=names), tmp_path / "b.out")
    assert (jaxba.load(tmp_path / "b.out").catalog.image_names, (tmp_path / "list.txt").read_text()) == (
        names,
        "mine.jpg\n",
    )


def test_only_the_list_of_the_file_that_is_replaced_is_replaced(tmp_path):
    scene, listed = bundler(tmp_path / "a.out"), tmp_path / "list.txt"
    for text, kept in (("mine\n" * 8, False), ("mine\n" * 30, True), ("\xe9\n" * 8, True)):
        listed.write_text(text, "latin-1")
        jaxba.save(scene.replace(image_names=NAMES), tmp_path / "a.out")
        assert (listed.read_text("latin-1") == text, jaxba.load(tmp_path / "a.out").catalog.image_names) == (
            kept,
            (*NAMES,),
        )
        (tmp_path / "a.list.txt").unlink(missing_ok=True)
    listed.write_text("mine\n" * 8)
    jaxba.save(scene, tmp_path / "b.out")
    assert [jaxba.load(tmp_path / x).catalog.image_names for x in ("a.out", "b.out")] == [("mine",) * 8, None]


def with_points(folder, edit, scene=TRUTH):
    """The model with the rows of points3D.txt edited, as lists of words."""
    jaxba.save(scene, folder, format="colmap-text")
    rows = [line.split() for line in (folder / "points3D.txt").read_text().splitlines()[1:]]
    (folder / "points3D.txt").write_text("".join(f"{words(*row)}\n" for row in edit(rows)))
    return jaxba.load(folder)


def cloud(track=()):
    return [[j + 1, *x, 1, 2, 3, 0, *track] for j, x in enumerate(np.random.default_rng(0).permutation(TRUTH.points))]


@pytest.mark.parametrize(
    ("edit", "kept"),
    [
        (lambda rows: rows[:300], 300),
        (lambda rows: [], 0),
        (lambda rows: cloud(), 0),
        (lambda rows: rows[:300] + cloud()[300:], 300),
        (lambda rows: [[j + 1, *row[1:]] for j, row in enumerate(rows[:300][::-1])], 300),
        (lambda rows: [row[:8] for row in rows], 400),
    ],
    ids=["filtered", "emptied", "a cloud", "partly a cloud", "numbered anew", "without tracks"],
)
def test_colmap_with_edited_points(tmp_path, edit, kept):
    scene, seen = with_points(tmp_path, edit), TRUTH.point_index < kept
    assert len(scene.pixels) == seen.sum()
    assert (scene.residuals() ** 2).sum() == pytest.approx((TRUTH.residuals()[seen] ** 2).sum())
    jaxba.save(scene, tmp_path / "out")
    again = pycolmap.Reconstruction(tmp_path / "out")
    assert (again.num_points3D(), again.compute_num_observations()) == (len(scene.points), seen.sum())
    assert sum(image.num_points2D() for image in again.images.values()) == len(TRUTH.pixels)


def test_a_rough_model_without_tracks_keeps_its_observations(tmp_path):
    rough = TRUTH.replace(
        extrinsics=reference.move_poses(TRUTH.extrinsics, np.random.default_rng(0).normal(0, 0.1, (8, 6)))
    )
    assert len(with_points(tmp_path, lambda rows: [row[:8] for row in rows], rough).pixels) == len(TRUTH.pixels)


def test_a_cloud_with_made_up_tracks_is_refused(tmp_path):
    with pytest.raises(jaxba.FileError, match="tracks in points3D do not lead to keypoints"):
        with_points(tmp_path, lambda rows: cloud(track=(1, 0)))


def test_colmap_text_keeps_64_bit_ids(tmp_path):
    ids = 2**62 + np.arange(400)
    jaxba.save(TRUTH.replace(catalog=jaxba.models.catalog.Catalog(point_ids=ids)), tmp_path, format="colmap-text")
    assert_array_equal(jaxba.load(tmp_path).catalog.point_ids, ids)


def test_a_database_is_named_as_such(tmp_path):
    connection = sqlite3.connect(tmp_path / "database.db")
    connection.execute("CREATE TABLE keypoints (image_id INTEGER)")
    connection.close()
    for path in tmp_path, tmp_path / "database.db":
        with pytest.raises(jaxba.FileError, match="COLMAP database holds keypoints and matches"):
            jaxba.load(path)
