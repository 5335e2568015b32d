"""Small files that expand without end are refused, and sound ones are read in a stream."""

import bz2
import gzip
import subprocess
import sys
import tracemalloc

import pytest

import jaxba

EDGE = b"EDGE_SE2 0 1 1 0 0 1 0 0 1 0 1\n"


def bomb(path, start, repeated):
    """2 GiB. Both formats allow one stream after another."""
    compress = bz2.compress if path.suffix == ".bz2" else gzip.compress
    path.write_bytes(compress(start) + compress(repeated * (2**20 // len(repeated))) * 2**11)
    return path


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("a.g2o.gz", b"", EDGE),
        ("a.g2o.gz", EDGE, b"\n"),
        ("a.txt.gz", b"1000 1000 199999999\n", b"0 "),
        ("a.txt.bz2", b"", b" "),
        ("a.out.gz", b"# Bundle file v0.3\n199999999 1\n", b"0 0 0\n"),
        ("a.nvm.gz", b"NVM_V3\n0\n", b"# more\n"),
    ],
)
@pytest.mark.slow
def test_a_file_that_expands_without_end_is_refused_before_it_is_parsed(tmp_path, name, start, repeated):
    path = bomb(tmp_path / name, start, repeated)
    tracemalloc.start()
    try:
        with pytest.raises(jaxba.FileError, match="expands more than 100 times"):
            jaxba.load(path)
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(sys.platform != "linux", reason="the limit on memory is Linux's")
def test_the_refusal_is_one_line_in_3_gb(tmp_path):
    command = ["sh", "-c", 'ulimit -v 3000000; exec "$0" -m jaxba info "$1"', sys.executable]
    done = subprocess.run([*command, bomb(tmp_path / "a.g2o.gz", b"", EDGE)], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), "decompress it first" in done.stderr) == (1, 1, True)


def test_a_sound_file_may_be_very_repetitive(tmp_path):
    (tmp_path / "a.g2o.gz").write_bytes(gzip.compress(EDGE * 50_000 + b" " * 2**24 + b"\n" + EDGE))
    assert len(jaxba.load(tmp_path / "a.g2o.gz").edges) == 50_001


def test_running_out_of_memory_names_the_file(tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError

    (tmp_path / "a.g2o").write_bytes(EDGE)
    monkeypatch.setattr("jaxba.edges.io.lines.Table.joined", fail)
    with pytest.raises(jaxba.FileError, match=r"a\.g2o: it is too large for the memory"):
        jaxba.load(tmp_path / "a.g2o")
