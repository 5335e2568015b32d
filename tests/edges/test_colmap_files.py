import gc
import pickle
import struct

import jax
import numpy as np
import pycolmap
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxba
from benchmarks import colmap_models
from jaxba import synthetic
from tests import reference

BIG = 2**32 + 5
TEXT = {
    "cameras.txt": "#\n7 SIMPLE_RADIAL 640 480 500 320 240 0.1\n3 OPENCV_FISHEYE 800 600 400 410 400 300 0 0 0 0\n",
    "images.txt": (
        f"1000 1 0 0 0 0 0 0 7 été à Paris 1.jpg\n370 190 {BIG} 5.5 6.5 -1 372 191 {BIG} 100 100 7\n"
        "3 1 0 0 0 1 0 0 3 no keys 3\n\n"
        f"7 0 0 0 1 0.1 0 0 3 b/c.png\n9 9 -1 380 340 {BIG}\n"
    ),
    "points3D.txt": f"{BIG} 0.2 -0.2 2 1 2 3 0 7 1 1000 2 1000 0\n7 -1 -1 3 4 5 6 0 1000 3\n3 0 0 9 7 8 9 0\n",
}


def write_text(folder, edit=lambda name, text: text):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in TEXT.items():
        (folder / name).write_bytes(edit(name, text).encode())
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def described(model):
    images = {i: (x.name, x.camera_id, [(*p.xy, p.point3D_id) for p in x.points2D]) for i, x in model.images.items()}
    tracks = {i: [(e.image_id, e.point2D_idx) for e in p.track.elements] for i, p in model.points3D.items()}
    points = {i: (*p.xyz, *p.color, tracks[i]) for i, p in model.points3D.items()}
    return images, points, {i: (c.model, c.width, c.height, *c.params) for i, c in model.cameras.items()}


@pytest.mark.parametrize("format", ["colmap", "colmap-text"])
def test_ids_order_names_and_keypoints_come_back(tmp_path, format):
    scene = jaxba.load(write_text(tmp_path / "in"))
    assert_allclose(scene.residuals()[2], [0.1, -0.1])
    jaxba.save(jaxba.pad(scene, images=4, points=5, observations=9, cameras=3), tmp_path / "out", format=format)
    again = jaxba.load(tmp_path / "out")
    assert again.catalog.image_names == ("été à Paris 1.jpg", "no keys 3", "b/c.png")
    ids = again.catalog.camera_ids, again.catalog.image_ids, again.catalog.point_ids
    assert [x.tolist() for x in ids] == [[7, 3], [1000, 3, 7], [BIG, 7, 3]]
    theirs = pycolmap.Reconstruction(tmp_path / "out")
    assert described(theirs)[1:] == described(pycolmap.Reconstruction(tmp_path / "in"))[1:]
    assert described(theirs)[0][7] == ("b/c.png", 3, [(9, 9, pycolmap.INVALID_POINT3D_ID), (380, 340, BIG)])
    stored = theirs.point3D(BIG).error
    theirs.update_point_3d_errors()
    assert stored == pytest.approx(theirs.point3D(BIG).error)


@pytest.mark.parametrize(
    "edit",
    [
        lambda _, text: "\ufeff" + text.replace("\n", " \r\n").rstrip(),
        lambda _, text: text.replace("\n\n", "\n"),
        lambda _, text: text.replace("\n", "\n\n").replace(" 0 0 ", "\t0\t0.0E+000 "),
        lambda name, text: text.replace("7 1 1000 2", "7 0 1000 9") if name == "points3D.txt" else text,
    ],
    ids=["windows", "no blank lines", "more blank lines", "tracks that disagree"],
)
def test_text_as_people_save_it(tmp_path, edit):
    clean, edited = jaxba.load(write_text(tmp_path / "a")), jaxba.load(write_text(tmp_path / "b", edit))
    assert clean.catalog.image_names == edited.catalog.image_names
    assert_array_equal(*(np.sort(scene.residuals(), 0) for scene in (clean, edited)))


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("cameras.txt", "0.1", "0,1", "cameras.txt, line 2: '0,1' is not a number; numbers need a decimal point"),
        ("cameras.txt", "SIMPLE_RADIAL", "RADIAL", "line 2: RADIAL has 5 parameters, not 4"),
        ("cameras.txt", "SIMPLE_RADIAL", "LEICA", "line 2: 'LEICA' is not a known camera model"),
        ("cameras.txt", "\n3 ", "\n7 ", "camera 7 is listed twice"),
        ("images.txt", "9 9 -1", "9 -1", "line 6: expected three numbers for each keypoint"),
        ("images.txt", "3 b/c", "4 b/c", "an image refers to camera 4"),
        ("images.txt", TEXT["images.txt"], "", "a point's track refers to image 7"),
        ("points3D.txt", "7 8 9 0\n", "7 8", "points3D.txt, line 3: expected POINT3D_ID"),
    ],
)
def test_faults_are_named(tmp_path, file, old, new, message):
    with pytest.raises(jaxba.FileError, match=message):
        jaxba.load(write_text(tmp_path, lambda name, text: text.replace(old, new) if name == file else text))


def test_damaged_binaries_load_or_raise_our_error(tmp_path):
    colmap_models.generated(cameras=2, frames=2, points=5).write(tmp_path)
    rng = np.random.default_rng(0)
    for name, data in contents(tmp_path).items():
        for bad in (data[:-3], data[:7], data + b"\0", struct.pack("<Q", 10**12) + data[8:]):
            (tmp_path / name).write_bytes(bad)
            with pytest.raises(jaxba.FileError, match=name):
                jaxba.load(tmp_path)
        for place in rng.integers(0, len(data), 150):
            (tmp_path / name).write_bytes(data[:place] + rng.bytes(2) + data[place + 2 :])
            try:
                with np.errstate(all="ignore"):
                    assert np.isfinite(jaxba.load(tmp_path).pixels).all()
            except jaxba.FileError as error:
                assert str(tmp_path) in str(error)
        (tmp_path / name).write_bytes(data)


@pytest.mark.parametrize("format", ["colmap", "colmap-text"])
@pytest.mark.parametrize("cameras", [1, 3])
def test_rigs_and_frames_are_written_consistently(tmp_path, format, cameras):
    model = colmap_models.generated(rigs=2, cameras=cameras, frames=3)
    model.write(tmp_path)
    scene = jaxba.load(tmp_path)
    assert (scene.residuals() ** 2).sum() / 2 == pytest.approx(colmap_models.cost(model))
    moved = scene.replace(extrinsics=reference.move_poses(scene.extrinsics, np.full((6 * cameras, 6), 0.01)))
    if cameras > 1:
        steps = 0.01 * ~scene.rig.reference[:, None] * np.ones(6)
        moved = moved.replace(cam_from_rig=reference.move_poses(scene.rig.cam_from_rig, steps))
    for saved in (moved, moved.replace(catalog=None)):
        jaxba.save(saved, tmp_path, format=format)
        assert len(contents(tmp_path)) == (5 if cameras > 1 or saved is moved else 3)
        theirs = pycolmap.Reconstruction(tmp_path)
        assert colmap_models.cost(theirs) == pytest.approx((moved.residuals() ** 2).sum() / 2)
        assert theirs.num_frames() == 6


def test_no_stale_file_shadows_a_save_and_others_are_left_alone(tmp_path):
    colmap_models.generated(cameras=3).write(tmp_path)
    (tmp_path / "project.ini").write_text("mine")
    jaxba.save(synthetic.tracks(3, 9)[0], tmp_path, format="colmap-text")
    assert sorted(contents(tmp_path)) == ["cameras.txt", "images.txt", "points3D.txt", "project.ini"]
    assert pycolmap.Reconstruction(tmp_path).num_images() == 3


def test_the_folder_above_a_model(tmp_path):
    write_text(tmp_path / "sparse/0")
    for path in (tmp_path, tmp_path / "sparse", tmp_path / "sparse/0/images.txt"):
        assert len(jaxba.load(path).points) == 3
    write_text(tmp_path / "sparse/1")
    with pytest.raises(jaxba.FileError, match=r"several models; name one of .*sparse/0, .*sparse/1"):
        jaxba.load(tmp_path)
    (tmp_path / "sparse/1/images.txt").unlink()
    with pytest.raises(jaxba.FileError, match=r"lacks images\.txt"):
        jaxba.load(tmp_path / "sparse/1")


def test_tracks_save_with_names_sizes_and_colours(tmp_path):
    start, mask = synthetic.tracks(3, 9)[0], np.ones((3, 9), bool)
    mask[0, 1] = mask[:, 4] = False
    labels = {"image_names": ["a.png", "b.png", "c d.png"], "colors": np.tile([1, 0.5, 0], (9, 1))}
    scene = start.replace(mask=mask, weights=np.full((3, 9), 0.5), **labels)
    jaxba.save(scene, tmp_path / "sparse/0")
    model = pycolmap.Reconstruction(tmp_path / "sparse/0")
    assert colmap_models.cost(model) == pytest.approx(2 * reference.cost(scene))
    assert (model.num_points3D(), model.compute_num_observations(), model.image(3).name) == (8, 23, "c d.png")
    assert (model.camera(1).width, *model.point3D(1).color) == (1280, 255, 128, 0)


def test_names_pass_through_jit_and_pickle_without_compiling_again(tmp_path, compilations):
    halve = jax.jit(lambda scene: scene.replace(points=scene.points / 2))
    first = halve(jaxba.load(write_text(tmp_path / "a")))
    compilations.clear()
    second = halve(jaxba.load(write_text(tmp_path / "b", lambda _, text: text.replace("b/c", "another"))))
    gc.collect()
    assert not compilations
    assert [scene.catalog.image_names[2] for scene in (first, second)] == ["b/c.png", "another.png"]
    jaxba.save(pickle.loads(pickle.dumps(second)), tmp_path / "c")
    assert jaxba.load(tmp_path / "c").catalog.point_ids[0] == BIG


def test_real_binary_models_survive(data, tmp_path):
    for path in (data / "colmap").glob("*_bin"):
        jaxba.save(jaxba.load(path), tmp_path)
        assert described(pycolmap.Reconstruction(tmp_path)) == described(pycolmap.Reconstruction(path))


def test_a_list_of_images_is_not_taken_for_a_model(tmp_path):
    write_text(tmp_path / "sparse")
    (tmp_path / "images.txt").write_text("a.jpg")
    assert len(jaxba.load(tmp_path).points) == 3
    scene = jaxba.load(tmp_path / "sparse")
    with pytest.raises(jaxba.FileError, match="not part of a model"):
        jaxba.save(scene, tmp_path)
    jaxba.save(scene, tmp_path, format="colmap")
    assert (tmp_path / "images.txt").read_text() == "a.jpg"


def test_keypoints_keep_their_places_when_observations_come_and_go(tmp_path):
    scene = jaxba.load(write_text(tmp_path / "a"))
    rows = {"image_index": [0, 2, 2], "point_index": [1, 0, 2], "pixels": [[100, 100], [380, 340], [1, 2]]}
    jaxba.save(scene.replace(**rows), tmp_path / "b")
    catalog = jaxba.load(tmp_path / "b").catalog
    assert (catalog.keypoint_index.tolist(), list(map(len, catalog.keypoints))) == ([1, 3, 2], [4, 0, 3])


@pytest.mark.parametrize("cameras", [1, 2])
def test_a_frame_without_a_pose_is_left_out_whole(tmp_path, cameras):
    colmap_models.generated(cameras=cameras).write(tmp_path)
    scene = jaxba.load(tmp_path)
    poses = scene.rig_from_world.copy()
    poses[0] = np.nan
    scene = scene.replace(rig_from_world=poses, mask=scene.image_index >= cameras)
    jaxba.save(scene, tmp_path)
    model = pycolmap.Reconstruction(tmp_path)
    assert (model.is_valid(), model.num_frames(), model.num_images()) == (True, 5, 5 * cameras)
    jaxba.save(scene, tmp_path / "a.txt.tum")
    assert np.loadtxt(tmp_path / "a.txt.tum").shape == (5, 8)


def test_image_poses_and_the_rig_can_be_replaced_together(tmp_path):
    colmap_models.generated(cameras=2).write(tmp_path)
    scene = jaxba.load(tmp_path)
    mounts = reference.move_poses(scene.rig.cam_from_rig, np.full((2, 6), 0.1))
    wanted = scene.replace(cam_from_rig=mounts).extrinsics
    assert_allclose(scene.replace(cam_from_rig=mounts, extrinsics=wanted).extrinsics, wanted, atol=1e-12)
