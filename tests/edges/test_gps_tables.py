import numpy as np
import pycolmap
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxba
from jaxba.edges.cli.gps import positions
from jaxba.edges.cli.labels import Labels

NAMES = ["DJI 0001.JPG", "day 2/b, é.jpg", "c.png"]
LABELS = Labels(3, np.array([5, 3, 9]), NAMES)
XYZ = np.array([[500001.5, 4000002.25, -3.5], [500011.5, 4000012.25, 13.5], [500021, 4000005, 4]])
GEODETIC = np.array([[-33.5, -70.25, 500], [-33.501, -70.251, 510], [-33.503, -70.2505, 490]])


def read(folder, text, labels=LABELS):
    (folder / "gps.csv").write_bytes(text.encode())
    return positions.read(folder / "gps.csv", labels)


def table(header, row, numbers, names=NAMES):
    return header + "".join(row.format(name, *x) for name, x in zip(names, numbers.tolist()))


CARTESIAN = {
    "plain": table("", "{} {} {} {}\n", XYZ),
    "tabs": table("", "{}\t{}\t{}\t{}\t\r\n", XYZ),
    "commas": table("\ufeff", '"{}", {}, {}, {}\r\n', XYZ),
    "a header": table("name,x,y,z\n", '"{}",{},{},{}\n', XYZ),
    "a header between spaces": table("Image X [m] Y [m] Z [m]\n", "{}  {}\t{} {}\n", XYZ),
    "any order": table("No;Z;Notiz;Northing;Bild;Easting\n", '1;{3};"a;\nb";{2};{0};{1}\n', XYZ),
    "a title and totals": table("Survey, 2024\n,,,\nsep=,\nid,File,E,N,H\n", '7,"{}",{},{},{}\n', XYZ) + ",Mean,1,2\n",
    "an empty first column": table("\tlabel\tx\ty\tz\n", "\t{}\t{}\t{}\t{}\n", XYZ),
    "decimal commas": "Name;X;Y;Z\n"
    + "".join(f"{n};{';'.join(map(str, x)).replace('.', ',')}\n" for n, x in zip(NAMES, XYZ)),
    "thousands": table("name,x,y,z\n", '"{}","{:,}","{:,}",{}\n', XYZ),
    "Metashape": table(
        "# Cameras (3)\n#Label,X/Easting,Y/Northing,Z/Altitude,Yaw,X_error,X_est\n", '"{}",{},{},{},9,1,2\n', XYZ
    ),
    "OpenDroneMap": table("EPSG:32633\n", "{} {} {} {} 90 -80 0\n", XYZ),
    "angles under a comment": table("# name x y z omega phi kappa\n", "{} {} {} {} 1 2 3\n", XYZ),
    "other spellings of names": table("", "{};{};{};{}\n", XYZ, ["C:\\DCIM\\dji\u00a00001.jpg", "b, e\u0301.jpg", "c"]),
    "a title of two words": table("Image Name X Y Z Yaw\n", "{} {} {} {} 9\n", XYZ),
    "a remark": table("# converted from lat lon alt\n", "{} {} {} {}\n", XYZ),
    "a time under a comment": table("# Columns: name x y z time\n", "{} {} {} {} 1.7e9\n", XYZ),
    "ids under a title": table("note,id,x,y,z\n", "ok,{},{},{},{}\n", XYZ, [5, 3, 9]),
    "ids": table("", "{} {} {} {}\n", XYZ, [5, 3, 9]),
}


@pytest.mark.parametrize("form", CARTESIAN)
def test_cartesian_tables(tmp_path, form):
    found = read(tmp_path, CARTESIAN[form])
    assert (found.images.tolist(), found.origin, np.isnan(found.sigmas).all()) == ([0, 1, 2], None, True)
    assert_array_equal(found.positions, XYZ)


def sexagesimal(angle):
    minutes, seconds = divmod(round(3600 * abs(angle), 6), 60)
    return f'"{minutes // 60:.0f} deg {minutes % 60:.0f}\' {seconds:.4f}""'


EXIFTOOL = [
    f'"./{n}",{sexagesimal(a)} S",{sexagesimal(b)} W",{c} m Above Sea Level\n' for n, (a, b, c) in zip(NAMES, GEODETIC)
]
DEGREES = {
    "plain": table("image,lat,lon,alt\n", '"{}",{},{},{}\n', GEODETIC),
    "any order": table(
        "Height;Longitude (deg);Altitude (m);Photo;Latitude (deg)\n", "3000;{2};{3};{0};{1}\n", GEODETIC
    ),
    "feet": table("file;latitude;longitude;altitude(feet)\n", "{};{};{};{}\n", GEODETIC / (1, 1, 0.3048)),
    "units": table("file;lat;lon;alt\n;deg;deg;[ft]\n", "{};{};{};{}\n", GEODETIC / (1, 1, 0.3048)),
    "radians": table("name;lat (rad);lon (rad);alt\n", "{};{};{};{}\n", GEODETIC * (np.pi / 180, np.pi / 180, 1)),
    "hemispheres": table("name;lat;N/S;lon;E/W;alt\n", "{};{};S;{};W;{}\n", abs(GEODETIC)),
    "speeds": table("name;lat;lon;alt;North (m/s);East (m/s)\n", "{};{};{};{};1;2\n", GEODETIC),
    "image sizes": table("name;width;height;lat;lon;Altitude AMSL\n", "{};4000;3000;{};{};{}\n", GEODETIC),
    "empty eastings": table("Name;Easting;Northing;Latitude;Longitude;Elevation\n", "{};;;{};{};{}\n", GEODETIC),
    "a datum as a title": table("WGS84\nname lat lon alt\n", "{} {} {} {}\n", GEODETIC),
    "NAD 83": table("EPSG:4269+5703\n", "{0} {2} {1} {3}\n", GEODETIC),
    "x and y too": table("name;X;Y;lat;lng;ele\n", "{0};{2};{1};{1};{2};{3}\n", GEODETIC),
    "sides": table(
        "FileName;GPSLatitude;GPSLatitudeRef;GPSLongitude;GPSLongitudeRef;GPSAltitude\n",
        "{};{};South;{};W;{}\n",
        abs(GEODETIC),
    ),
    "exiftool": "".join(["SourceFile,GPSLatitude,GPSLongitude,GPSAltitude\n", *EXIFTOOL]),
    "Metashape": table("#Label\tX/Longitude\tY/Latitude\tZ/Altitude\n", "{0}\t{2}\t{1}\t{3}\n", GEODETIC),
    "OpenDroneMap": table("EPSG:4326\n", "{0} {2} {1} {3}\n", GEODETIC),
}


@pytest.mark.parametrize("form", DEGREES)
def test_degrees_become_colmaps_east_north_and_up(tmp_path, form):
    found = read(tmp_path, DEGREES[form])
    assert_allclose(found.origin, GEODETIC[1])
    expected = pycolmap.GPSTransform(pycolmap.GPSTransformEllipsoid.WGS84).ellipsoid_to_enu(GEODETIC, *GEODETIC[1])
    assert_allclose(found.positions, expected, atol=1e-3)


def test_rows_without_a_fix_are_counted_and_left_out(tmp_path):
    found = read(tmp_path, "name,lat,lon,alt\nc.png,0,0,0\nDJI 0001,,,\nid:3,1,179.9999,5\nlost.jpg,x,y,z\n")
    assert (found.images.tolist(), found.origin, found.strangers, found.unfixed) == ([1], (1, 179.9999, 5), 1, 2)


@pytest.mark.parametrize(
    ("text", "sigmas"),
    [
        ("c.png 1 2 3 4", [4, 4, 4]),
        ("# name x y z\nc.png 1 2 3 4 5 6", [4, 5, 6]),
        ("# image name x y z sigma\nc.png 1 2 3 4", [4, 4, 4]),
        ("# x y z\nc.png 1 2 3 4", [4, 4, 4]),
        ("# name, x, y, z, s\nc.png 1 2 3 4", [4, 4, 4]),
        ("name,x,y,z,sz,sx,sy,acc_x\nc.png,1,2,3,6,4,5,9", [4, 5, 6]),
        ("name,lat,lon,alt,Horizontal Accuracy (cm),vAcc\nc.png,1,2,3,400,6", [4, 4, 6]),
        ("name,lat,lon,alt,RtkStdLat,RtkStdLon,RtkStdHgt\nc.png,1,2,3,5,4,6", [4, 5, 6]),
        ("name,x,y,z,sigma\nc.png,1,2,3,", [np.nan] * 3),
        ("EPSG:4326\nc.png 1 2 3 0 0 0 4 6", [4, 4, 6]),
    ],
)
def test_standard_deviations(tmp_path, text, sigmas):
    assert_allclose(read(tmp_path, text).sigmas, [sigmas])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table("", "{};{};{};{}\n", GEODETIC), "look like latitudes and longitudes"),
        (table("name;Easting;Northing;z\n", "{};{};{};{}\n", GEODETIC), "look like latitudes and longitudes"),
        ("c.png 47 8 400\nid:3 47.22 8 400", "look like latitudes and longitudes"),
        ("name,x,y,z (ft)\nc.png,1,2,3", "the height is not in metres"),
        ("name gimbal yaw x y z\nc.png 0 1 2 3", "line 2: it has fewer cells"),
        ("ID,Bild,x,y,z\n5,other.jpg,1,2,3", "no line is IMAGE X Y Z"),
        ("0005 1 2 3", "no line is IMAGE X Y Z"),
        ("name,lat,lon\nc.png,1,2", "line 1: no column is titled as an altitude"),
        ("name,lat,lon,alt,Lat\nc.png,1,2,3,4", "line 1: the columns 'lat' and 'Lat' mean the same"),
        ("name,lat,lon,alt\nc.png,91,2,3", "line 2: a latitude or a longitude is out of range"),
        ("name,x,y,z\nc.png,1,,3", "line 2: a coordinate is missing"),
        ("name,x,y,z\nc.png,1,5,2,5,3,5", "line 2: it has more cells"),
        ("name,x,y,z\nc.png,1,two,3", "line 2: 'two' is not a number"),
        ('name,x,y,z\nc.png,"1,234",2,3', "line 2: the comma in '1,234' may mark decimals or thousands"),
        ("c.png 1 2 3 4 5", "line 1: expected IMAGE X Y Z"),
        ("c.png 1 2 3 -4", "line 1: expected positive standard deviations"),
        ("a/c.png 1 2 3\nb/c.png 1 2 3", "line 2: 'b/c.png' fits the same image as 'a/c.png'"),
        ('c.png,1,2,3\n"lost.png,1,2,3\nDJI 0001,1,2,3', "line 2: a quote is never closed"),
        ("other.png 1 2 3", "no line is IMAGE X Y Z"),
    ],
)
def test_faults_and_ambiguities_are_named(tmp_path, text, message):
    with pytest.raises(jaxba.FileError, match=message):
        read(tmp_path, text)


def test_numbers_are_names_before_they_are_ids(tmp_path):
    labels = Labels(3, np.array([4, 1, 2]), ["1.jpg", "2.jpg", "3.jpg"])
    found = read(tmp_path, "".join(f"{i} {i} 0 9\n" for i in range(1, 5)), labels)
    assert (found.images.tolist(), found.strangers, labels.find("id:4")) == ([0, 1, 2], 1, 0)
    found = read(tmp_path, "nr,Bild,x,y,z\n1,3.jpg,0,0,0\n2,1.jpg,5,5,5\n3,lost.jpg,1,1,1", labels)
    assert found.images.tolist() == [2, 0]
    assert read(tmp_path, "id,shot,x,y,z\n1,3,0,0,0\n2,1,5,5,5", labels).images.tolist() == [2, 0]


def test_labels_that_could_be_mistaken(tmp_path):
    with pytest.raises(ValueError, match=r"'1' could be the image '01\.jpg' or"):
        Labels(2, np.array([2, 1]), ["01.jpg", "02.jpg"]).find("1")
    rig = Labels(3, np.arange(3), ["left/a.png", "right/a.png", "left/b.png"])
    with pytest.raises(ValueError, match="fits both"):
        rig.find("a.png")
    assert [rig.find(label) for label in ("right/a", "b.png", "right/b.png")] == [1, 2, None]
    with pytest.raises(jaxba.FileError, match="shifted by one"):
        read(tmp_path, "1 0 0 0\n2 1 0 0\n3 0 1 0", Labels(3, None))
