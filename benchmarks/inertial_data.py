"""The real readings that the gtsam package ships: EuRoC V1_01 (Burri et al., 2016) and KITTI (Geiger et al., 2013)."""

import csv
from pathlib import Path
from typing import NamedTuple

import gtsam
import numpy as np
from scipy.spatial.transform import Rotation

import jaxba

FOLDER = Path(gtsam.__file__).parent / "Data"


class Recording(NamedTuple):
    readings: jaxba.imu.Readings
    noise: dict
    walk: dict
    cam_from_imu: np.ndarray
    intrinsics: np.ndarray
    frames: list  # the ids and the pixels of each
    gps: np.ndarray | None = None


def euroc(every):
    """30 s, of which the first 5 are at rest. The camera runs at 20 Hz, and `every` thins that out."""
    with (FOLDER / "eqvio_processed_30s.csv").open() as file:
        rows = list(csv.DictReader(file))
    meta = {row["key"]: row["value"] for row in rows if row["row_type"] == "meta"}

    def table(kind, names):
        return np.array([[row[name] for name in names.split()] for row in rows if row["row_type"] == kind], float)

    imu, seen = table("imu", "t_rel gx gy gz ax ay az"), table("vision_feature", "t_rel landmark_id u_norm v_norm")
    fx, fy, cx, cy = (float(meta[f"camera_{name}"]) for name in ("fx", "fy", "cx", "cy"))
    rotation = Rotation.from_quat([float(meta[f"T_ci_q{axis}"]) for axis in "xyzw"]).as_matrix()
    mount = jaxba.se3.inverse(np.c_[rotation, [float(meta[f"T_ci_t{axis}"]) for axis in "xyz"]])
    times = np.unique(seen[:, 0])[::every]
    frames = [(x[:, 1].astype(int), x[:, 2:] * (fx, fy) + (cx, cy)) for x in (seen[seen[:, 0] == t] for t in times)]
    # The file's own densities allow for the rotors' vibration, unlike the data sheet's.
    densities = [
        float(meta[f"eqf.input_var_{name}"]) ** 0.5 for name in ("gyr", "acc", "gyr_bias_walk", "acc_bias_walk")
    ]
    noise = {"gyroscope_noise": densities[0], "accelerometer_noise": densities[1]}
    walk = {"gyroscope_walk": densities[2], "accelerometer_walk": densities[3]}
    readings = jaxba.imu.split(imu[:, 0], imu[:, 1:4], imu[:, 4:], times)
    return Recording(readings, noise, walk, mount, np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]), frames)


def kitti():
    """Eight minutes of driving, with a GPS fix each second. The first fix lies in a gap of the readings."""
    imu = np.loadtxt(FOLDER / "KittiEquivBiasedImu.txt", skiprows=1)
    gps = np.loadtxt(FOLDER / "KittiGps_converted.txt", skiprows=2, delimiter=",")
    noise = {"gyroscope_noise": 1.75e-4, "accelerometer_noise": 0.01}
    walk = {"gyroscope_walk": 2.91e-6, "accelerometer_walk": 1.67e-4}
    readings = jaxba.imu.split(imu[:, 0], imu[:, 5:], imu[:, 2:5], gps[:, 0])
    return Recording(readings, noise, walk, np.eye(3, 4), np.eye(3), [], gps[:, 1:])


def at_rest(recording, intervals):
    """The first pose and the biases, from the mean readings."""
    rates, forces = (
        np.average(x[:intervals].reshape(-1, 3), 0, recording.readings.dt[:intervals].ravel())
        for x in recording.readings[:2]
    )
    imu_from_world = Rotation.align_vectors(forces, [0, 0, 1])[0].as_matrix()
    pose = jaxba.se3.compose(recording.cam_from_imu, np.c_[imu_from_world, np.zeros(3)])
    return pose, np.r_[rates, forces * (1 - 9.81 / np.linalg.norm(forces))]
