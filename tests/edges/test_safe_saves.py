"""No save loses anything, wherever it lands and whenever it is killed."""

import gzip
import os
import shutil
import stat
import subprocess
import sys

import pycolmap
import pytest

import jaxba
from benchmarks import colmap_models
from jaxba import synthetic
from jaxba.edges.io.staging import staging

NEW, RESTORED = synthetic.tracks(3, 9)[0], synthetic.tracks(5, 7)[0]
CHANGES = "rename", "replace", "unlink", "rmdir", "link", "symlink", "mkdir", "fsync"


def old_model(folder):
    folder.mkdir(parents=True)
    colmap_models.generated(cameras=2, frames=2, points=5).write(folder)
    return folder


def sizes(folder):
    scene = jaxba.load(folder)
    return len(scene.extrinsics), len(scene.points), scene.rig is not None


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def kill_points(folder, format, links, monkeypatch):
    """Copies of the folder as it stands before each change that a save makes to the disk."""
    copies, busy = [], []

    def watched(name, original):
        def call(*arguments, **options):
            if name == "symlink" and not links and not busy:
                raise PermissionError(1, "Operation not permitted")
            if not busy and name != "fsync":
                busy.append(True)
                copies.append(shutil.copytree(folder, folder.with_name(f"killed {len(copies)}"), symlinks=True))
                busy.clear()
            return original(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in CHANGES:
            patch.setattr(os, name, watched(name, getattr(os, name)))
        jaxba.save(NEW, folder, format=format)
    return [*copies, folder]


@pytest.mark.parametrize("format", ["colmap", "colmap-text"])
@pytest.mark.parametrize("links", [True, False], ids=["links", "no links"])
def test_a_killed_save_leaves_one_whole_model(tmp_path, monkeypatch, format, links):
    seen, hidden = set(), 0
    for folder in kill_points(old_model(tmp_path / "model"), format, links, monkeypatch):
        seen.add(ours := sizes(folder))
        try:
            theirs = pycolmap.Reconstruction(folder)
            assert (theirs.num_images(), theirs.num_points3D(), theirs.num_frames() < theirs.num_images()) == ours
        except ValueError:
            hidden += 1
        jaxba.save(RESTORED, folder)
        assert sorted(os.listdir(folder)) == ["cameras.bin", "images.bin", "points3D.bin"]
        assert (sizes(folder), any(path.is_symlink() for path in folder.iterdir())) == ((5, 7, False), False)
    assert seen == {(4, 5, True), (3, 9, False)}
    assert hidden == 0 if links else hidden <= 8


@pytest.mark.parametrize("links", [True, False], ids=["links", "no links"])
def test_a_model_restored_after_a_killed_save_is_the_model(tmp_path, monkeypatch, links):
    backup = tmp_path / "backup"
    backup.mkdir()
    colmap_models.generated(cameras=2, frames=3, points=6).write(backup)
    for folder in kill_points(old_model(tmp_path / "model"), "colmap", links, monkeypatch):
        for path in backup.iterdir():
            (folder / path.name).write_bytes(path.read_bytes())
        assert sizes(folder) == (6, 6, True)
        with monkeypatch.context() as patch, pytest.raises(jaxba.FileError, match="No space"):
            patch.setattr(os, "fsync", failing_after(0, os.fsync))
            jaxba.save(NEW, folder)
        assert sizes(folder) == (6, 6, True)


def failing_after(count, original, steps=None):
    steps = steps or iter(range(count))

    def call(*arguments, **options):
        if next(steps, None) is None:
            raise OSError(28, "No space left on device")
        return original(*arguments, **options)

    return call


def test_a_save_that_fails_anywhere_leaves_one_whole_model(tmp_path, monkeypatch):
    seen = set()
    for allowed in range(40):
        folder, steps = old_model(tmp_path / str(allowed)), iter(range(allowed))
        with monkeypatch.context() as patch:
            for name in CHANGES:
                patch.setattr(os, name, failing_after(allowed, getattr(os, name), steps))
            try:
                jaxba.save(NEW, folder)
            except jaxba.FileError as error:
                assert "No space" in str(error)
        seen.add(sizes(folder))
    assert seen == {(4, 5, True), (3, 9, False)}


@pytest.mark.parametrize(("name", "moved"), [(".jaxba-whole", []), (".jaxba-moving", ["points3D.bin"])])
def test_a_model_that_is_only_staged_still_opens(tmp_path, name, moved):
    jaxba.save(NEW, tmp_path / "new")
    (tmp_path / "new").rename(tmp_path / name)
    for file in moved:
        (tmp_path / name / file).rename(tmp_path / file)
    assert sizes(tmp_path) == (3, 9, False)


def test_only_abandoned_staging_folders_are_removed(tmp_path):
    with staging(tmp_path, "a.txt") as abandoned:
        pass
    for folder in abandoned, tmp_path / ".jaxba-x8d2.partial":
        folder.mkdir()
        (folder / "images.bin").write_text("half")
    with staging(tmp_path, "a.txt") as live_file, staging(tmp_path) as live_model:
        jaxba.save(NEW, tmp_path)
        jaxba.save(synthetic.collection(3, 9)[0], tmp_path / "a.txt")
        assert set(tmp_path.glob(".*")) == {live_file, live_model}


@pytest.mark.parametrize("format", ["colmap", "colmap-text"])
def test_a_private_model_stays_private(tmp_path, format):
    jaxba.save(NEW, tmp_path / "model")
    for path in (tmp_path / "model").iterdir():
        path.chmod(0o600)
    jaxba.save(jaxba.load(old_model(tmp_path / "rigs")), tmp_path / "model", format=format)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "model").iterdir()] == [0o600] * 5


def test_a_folder_above_the_model_stands_for_it_in_a_save_too(tmp_path):
    old_model(tmp_path / "project/sparse/0")
    scene = jaxba.load(tmp_path / "project")
    jaxba.save(scene.replace(points=scene.points + 1), tmp_path / "project")
    assert os.listdir(tmp_path / "project") == ["sparse"]
    assert (jaxba.load(tmp_path / "project/sparse/0").points == scene.points + 1).all()
    # A model that was not named is not replaced.
    jaxba.save(NEW, tmp_path / "project")
    jaxba.save(jaxba.load(tmp_path / "project/sparse/0"), tmp_path / "project/sparse")
    assert (jaxba.load(tmp_path / "project/sparse/0").points == scene.points + 1).all()


def test_python_spares_the_files_of_the_input(tmp_path):
    scene = jaxba.load(old_model(tmp_path / "model"))
    (tmp_path / "link.ply").symlink_to(tmp_path / "model/images.bin")
    before = contents(tmp_path)
    for name in ("model/points3D.bin", "model/cameras.txt", "link.ply"):
        with pytest.raises(jaxba.FileError, match="part of the input"):
            jaxba.save(scene, tmp_path / name, format="ply")
        with pytest.raises(jaxba.FileError, match="part of the input"):
            jaxba.write_report(scene, None, tmp_path / name)
        with pytest.raises(jaxba.FileError, match="belongs to the COLMAP model"):
            jaxba.save(NEW, tmp_path / name, format="ply")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("solve project --report project/sparse/0/points3D.bin", "part of the input"),
        ("solve project -o out/ --report out/images.bin", "both OUTPUT and --report"),
        ("solve project/sparse/0/images.bin --checkpoint project/sparse/0", "a place of its own"),
        ("solve project -o gps/ --position-priors gps/cameras.txt", "both OUTPUT and --position-priors"),
        ("convert bundler/bundle.out bundler/list.txt", "part of the input"),
        ("solve project --lossy -o out/a.out --report out/list.txt", "both OUTPUT and --report"),
    ],
)
@pytest.mark.slow
def test_the_command_line_gives_each_file_one_use(tmp_path, arguments, message):
    old_model(tmp_path / "project/sparse/0")
    jaxba.save(synthetic.collection(2, 9)[0].replace(image_names=["a", "b"]), tmp_path / "bundler/bundle.out")
    (tmp_path / "gps").mkdir()
    (tmp_path / "gps/cameras.txt").write_text("a 1 2 3")
    before = contents(tmp_path)
    command = [sys.executable, "-m", "jaxba", *arguments.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, message in done.stderr, contents(tmp_path)) == (1, True, before)


def test_names_that_colmap_would_confuse_are_not_exported_as_text(tmp_path):
    scene = NEW.replace(image_names=["my a.png", "my b.png", "c.png"])
    with pytest.raises(jaxba.FileError, match=r"first space.*'my a\.png'"):
        jaxba.save(scene, tmp_path / "a", format="colmap-text")
    jaxba.save(scene, tmp_path / "a", format="colmap-text", lossy=True)
    jaxba.save(jaxba.load(tmp_path / "a"), tmp_path / "b")
    assert jaxba.load(tmp_path / "b").catalog.image_names == scene.catalog.image_names


def test_compression_works_after_pycolmap(tmp_path):
    """Imported before zlib, pycolmap takes over half of its functions."""
    script = (
        "import pycolmap, jax, jaxba; jaxba.save(jaxba.synthetic.collection(9, 900)[0], 'a.txt.gz');"
        "jaxba.load('a.txt.gz'); print(jax.jit(lambda x: x + 1)(1))"
    )
    cache = {"JAX_COMPILATION_CACHE_DIR": "cache", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    for _ in range(2):
        done = subprocess.run(
            [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | cache, capture_output=True, timeout=200
        )
        assert (done.returncode, done.stdout) == (0, b"2\n")
    assert any((tmp_path / "cache").iterdir())
    assert gzip.decompress((tmp_path / "a.txt.gz").read_bytes()).startswith(b"9 900 ")
