"""Times `predict` beside HistomicsTK's nucleus detection, on one all-tissue slide and in one run. For Linux.

usage: python benchmarks/speed.py SLIDE [--also SLIDE]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np

from cytomine_cellularity.demo.run import SAMPLE, SAMPLE_MPP
from cytomine_cellularity.demo.standin import StandIn
from cytomine_cellularity.slides.local import open_slide
from cytomine_cellularity.slides.slide import Box

HERE = Path(__file__).parent
PEER_ENVIRONMENT = HERE.parent / "build" / "histomicstk"
PEER_CROP_PX = 2048
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


@dataclass(frozen=True)
class Timing:
    wall_s: float
    cpu_s: float
    peak_mb: float
    area_mm2: float
    nuclei: int

    def __str__(self) -> str:
        return (
            f"{self.wall_s:6.1f} s wall {self.cpu_s:6.1f} s CPU {self.cpu_s / self.area_mm2:7.3f} CPU s/mm² "
            f"{self.peak_mb:5.0f} MB {self.area_mm2:7.2f} mm² {self.nuclei:8} nuclei"
        )


def time_predict(*arguments: object) -> Timing:
    """The whole process, from start-up to the last file."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "cytomine_cellularity", "predict", *map(str, arguments), "--out", out]
        start = time.perf_counter()
        process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - start
        if process.returncode:
            raise click.ClickException(f"predict failed: {' '.join(command)}")
        scores = json.loads(next(Path(out).glob("*/result.json")).read_bytes())["scores"]
    cpu_s = usage.ru_utime + usage.ru_stime
    return Timing(wall_s, cpu_s, usage.ru_maxrss / 1024, scores["analysed_mm2"], scores["nuclei"])


def time_on_server(path: Path) -> Timing:
    """The job's own process. The stand-in shares the cores with it, which lengthens only the wall time."""
    with StandIn("current") as server, closing(open_slide(path)) as slide:
        server.world.add_image(path.name, slide)
        user = server.world.manager
        keys = "--public-key", user["publicKey"], "--private-key", user["privateKey"]
        return time_predict("--host", server.host, *keys, "--project", server.world.project["id"], "--workers", 1)


def peer_python() -> Path:
    """Without its declared dependencies, which pull in every slide reader down to GDAL."""
    python = PEER_ENVIRONMENT / "bin" / "python"
    if not (ready := PEER_ENVIRONMENT / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", PEER_ENVIRONMENT], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", "-r", HERE / "histomicstk.txt"], check=True)
        ready.touch()
    return python


def time_peer(path: Path) -> float:
    """CPU seconds a mm², for detection alone on pixels that are already in memory."""
    with closing(open_slide(path)) as slide, tempfile.TemporaryDirectory() as scratch:
        if slide.mpp is None:
            raise click.ClickException(f"{path} has no pixel size.")
        np.save(crop := Path(scratch, "crop.npy"), slide.read(0, Box(0, 0, PEER_CROP_PX, PEER_CROP_PX)))
        output = subprocess.check_output(
            [peer_python(), "-Wignore", HERE / "histomicstk_detect.py", crop], env=os.environ | ONE_THREAD
        )
        cpu_s, nuclei = json.loads(output)
        area_mm2 = PEER_CROP_PX**2 * slide.mpp[0] * slide.mpp[1] / 1e6
    click.echo(
        f"{'HistomicsTK, crop':22}{cpu_s:20.1f} s CPU {cpu_s / area_mm2:7.3f} CPU s/mm² "
        f"{area_mm2:16.2f} mm² {nuclei:8} nuclei"
    )
    return float(cpu_s / area_mm2)


def shown(title: str, timing: Timing) -> Timing:
    click.echo(f"{title:22}{timing}")
    return timing


@click.command()
@click.argument("slide", type=click.Path(exists=True, path_type=Path))
@click.option("--also", multiple=True, type=click.Path(exists=True, path_type=Path), help="Time this slide once too.")
@click.option("--repeats", default=3, show_default=True)
def main(slide: Path, also: tuple[Path, ...], repeats: int) -> None:
    """SLIDE is tissue from edge to edge, at about 0.5 µm a pixel. The rounds alternate, and medians are compared."""
    peer, one, two = [], [], []
    for _ in range(repeats):
        peer.append(time_peer(slide))
        one.append(shown("1 worker", time_predict(slide, "--workers", 1)))
        two.append(shown("2 workers", time_predict(slide, "--workers", 2)))
    shown("stand-in, 1 worker", time_on_server(slide))
    shown("500 × 300 px picture", time_predict(SAMPLE, "--mpp", SAMPLE_MPP))
    for other in also:
        shown(other.name, time_predict(other))
    ratio = statistics.median(peer) / statistics.median(timing.cpu_s / timing.area_mm2 for timing in one)
    speed_up = statistics.median(timing.wall_s for timing in one) / statistics.median(timing.wall_s for timing in two)
    click.echo(
        f"The whole job takes 1/{ratio:.1f} of HistomicsTK's CPU time. Two workers are {speed_up:.2f} times as fast."
    )


if __name__ == "__main__":
    main()
