"""Launches the job as Cytomine's web UI would, then draws what it left on the server."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from ..errors import CellularityError
from ..reports.figures import overlay
from ..server.annotations import ImageAnnotations
from ..server.connection import Connection, Credentials
from ..slides.local import open_slide
from ..vocabulary import meaning_of
from .standin import StandIn

SAMPLE = Path(__file__).parent / "histo.jpg"
SAMPLE_MPP = 0.5  # judged by eye: the picture states none


def run_demo(out: Path) -> tuple[dict[str, str], Path]:
    """The image's properties, and the path of the overlay."""
    os.environ["no_proxy"] = "127.0.0.1"  # a proxy could not reach the stand-in
    slide = open_slide(SAMPLE)
    slide.mpp = SAMPLE_MPP, SAMPLE_MPP
    with StandIn("legacy") as server:
        world = server.world
        image, user = world.add_image(SAMPLE.name, slide), world.launch_job(world.manager)
        credentials = Credentials(server.host, user["publicKey"], user["privateKey"])
        keys = {"CYTOMINE_PUBLIC_KEY": credentials.public_key, "CYTOMINE_PRIVATE_KEY": credentials.private_key}
        command = [sys.executable, "-m", "cytomine_cellularity", "predict", "--host", server.host]
        # The stand-in's port is new each time, so the job's own folder would count each demo as another image.
        with tempfile.TemporaryDirectory() as scratch:
            options = ["--project", str(world.project["id"]), "--out", scratch]
            if subprocess.run(command + options, env=os.environ | keys, check=False).returncode:
                raise CellularityError("The demo's job failed.")
            shutil.copytree(scratch, out, dirs_exist_ok=True)
        with closing(Connection(credentials)) as connection:
            nuclei = ImageAnnotations(connection, image).by_user(user["id"])

    classes = {term["id"]: str(meaning_of(term["name"])) for term in world.all("Term")}
    properties = {item["key"]: item["value"] for item in world.all("Property", domainIdent=image["id"])}
    caption = f"purity {properties['purity_percent']}%, cellularity {properties['cellularity_percent']}%"
    labelled = [(classes[term], nucleus.shape) for nucleus in nuclei for term in nucleus.terms]
    overlay(slide.read(0, slide.levels[0].box), SAMPLE_MPP, labelled, caption).save(out / "overlay.png")
    return properties, out / "overlay.png"
