"""Pictures made from the demo's sample, and short ways to run the program and act as a person on the server."""

import copy
import json
import os
import re
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pandas as pd
import shapely
import tifffile
from click.testing import CliRunner
from PIL import Image

from cytomine_cellularity.analysis.scan import Parallelism
from cytomine_cellularity.cli import program
from cytomine_cellularity.commands.predict import predict as predict_command
from cytomine_cellularity.commands.project import ProjectInputs
from cytomine_cellularity.commands.project_sink import open_project
from cytomine_cellularity.commands.train import train as train_command
from cytomine_cellularity.demo.run import SAMPLE
from cytomine_cellularity.demo.standin.world import ANNOTATIONS
from cytomine_cellularity.model import load_model
from cytomine_cellularity.server.connection import Connection, Credentials, Patience
from cytomine_cellularity.slides.local import ArraySlide, open_slide
from cytomine_cellularity.vocabulary import PROPOSALS, meaning_of

HE = np.asarray(Image.open(SAMPLE))  # 500 wide, 300 high
QUICK = Patience(reply_s=5, pauses_s=(0,) * 8)


def tissue(width, height):
    return np.pad(HE, ((0, max(0, height - 300)), (0, max(0, width - 500)), (0, 0)), "symmetric")[:height, :width]


def glass(width, height):
    return np.random.default_rng(0).normal(238, 3, (height, width, 3)).clip(0, 255).astype(np.uint8)


def write_tiff(path, rgb, mpp=0.5, downsamples=(1,), **options):
    with tifffile.TiffWriter(path) as file:
        for down in downsamples:
            scale = {
                "resolution": [1e4 / size / down for size in np.broadcast_to(mpp, 2)],
                "resolutionunit": "CENTIMETER",
            }
            settings = {"tile": (256, 256), "photometric": "rgb", "metadata": None} | scale | options
            file.write(np.asarray(Image.fromarray(rgb).reduce(down)), subfiletype=int(down > 1), **settings)
    return path


def write_regions(path, *regions):
    """Each region is (name, class, shape)."""
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(shape),
            "properties": {"name": name} | ({"classification": {"name": label}} if label else {}),
        }
        for name, label, shape in regions
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def write_tumour(path):
    """A drawn tumour over all of `HE`. Without that diagnosis the shipped model doubts that it is cancer."""
    return write_regions(path, ("tumour", "Tumour", shapely.box(0, 0, 500, 300)))


def tumour_area(nuclei, mpp=0.5):
    """What cellularity measures, by geometry alone: the malignant cells, with the gaps within a nest closed."""
    model, malignant = load_model(), nuclei.geometry[nuclei.label == "malignant"].to_numpy()
    margin_px, half_gap_px = model.cell_margin_um / mpp, model.nest_gap_um / 2 / mpp
    return shapely.union_all(shapely.buffer(malignant, margin_px + half_gap_px)).buffer(-half_gap_px)


def write_biased_model(path, towards, by=100.0):
    model = load_model()
    bias = model.classifier.bias + np.float32(by) * (np.arange(4) == towards)
    path.write_bytes(replace(model, title="biased", classifier=replace(model.classifier, bias=bias)).to_bytes())
    return path


def run(*arguments, expect=0, env=None):
    outcome = CliRunner().invoke(program, [str(argument) for argument in arguments], env=env, catch_exceptions=False)
    assert outcome.exit_code == expect, outcome.output
    return outcome.output


def summary(out):
    return pd.read_csv(out / "summary.csv", dtype={"image": str}).set_index("image")


def nuclei(out, image):
    table = pd.read_parquet(out / image / "nuclei.parquet")
    return table.assign(geometry=shapely.from_wkb(table.geometry))


def predict(image, out, *options):
    """The image's row of the summary, and its nuclei."""
    run("predict", image, "--out", out, *options)
    return summary(out).loc[image.stem], nuclei(out, image.stem)


def distances_to_nearest(found, others):
    return np.linalg.norm(np.asarray(found)[:, None] - np.asarray(others), axis=2).min(axis=1)


class Project:
    """A stand-in with one image, which is not square, and the terms that a user would have."""

    def __init__(
        self, server, rgb=HE[:200, :320], terms=("Tumour", "Stroma", "ROI", "Exclude", "Checked", "Look here next")
    ):
        self.server, self.world = server, server.world
        self.image = self.world.add_image("case 1.svs", ArraySlide(rgb, (0.5, 0.5)))
        self.terms = {name: self.world.add_term(name)["id"] for name in terms}
        self.pathologist = self.world.add_user("pathologist")
        self._connections = {}

    def connect(self, user=None):
        user = user or self.world.manager
        if user["id"] not in self._connections:
            credentials = Credentials(self.server.host, user["publicKey"], user["privateKey"])
            self._connections[user["id"]] = Connection(credentials, QUICK)
        return self._connections[user["id"]]

    def close(self):
        for connection in self._connections.values():
            connection.close()

    def opened(self, user=None, out=None, **inputs):
        inputs = ProjectInputs(self.world.project["id"], **inputs)
        return open_project(self.connect(user), inputs, Parallelism(1, 1024), out, lambda *_: None)

    def predict(self, user=None, out=None, model=None, max_annotations=5000, **inputs):
        with self.opened(user, out, model_file=model, max_annotations=max_annotations, **inputs) as (source, sink):
            return predict_command(source, sink)

    def train(self, user=None, out=None, labels=None, **inputs):
        with self.opened(user, out and out.parent, labels=labels or {}, **inputs) as (source, sink):
            return train_command(source, sink, out.name if out else "")

    def options(self, user=None, command="predict"):
        user = user or self.world.manager
        keys = ["--public-key", user["publicKey"], "--private-key", user["privateKey"]]
        return [command, "--host", self.server.host, "--project", str(self.world.project["id"]), *keys]

    def draw(self, shape, term, user=None):
        """`shape` is in Cytomine's coordinates, with y up."""
        user = user or self.pathologist
        body = {"image": self.image["id"], "user": user["id"], "location": shape.wkt, "term": [self.terms[term]]}
        return self.connect(user).post("annotation.json", body)["annotation"]

    def note(self, item, key, value):
        body = {"domainClassName": item["class"], "domainIdent": item["id"], "key": key, "value": value}
        self.connect(self.pathologist).post(f"domain/{item['class']}/{item['id']}/property.json", body)

    def layer(self, user=None):
        """Without the suggested fields and proposed outlines."""
        found = self.world.all("UserAnnotation", "AlgoAnnotation", user=(user or self.world.manager)["id"])
        proposals = {term["id"] for term in self.world.all("Term") if meaning_of(term["name"]) in PROPOSALS}
        return [item for item in found if not proposals & item["_terms"].keys()]

    def squares(self):
        """Of the sample to review."""
        return self.suggestions("Review sample")

    def suggestions(self, name="Look here next"):
        terms = {term["id"] for term in self.world.all("Term", name=name)}
        return [item for item in self.world.all("UserAnnotation", "AlgoAnnotation") if terms & item["_terms"].keys()]

    def properties(self, item=None):
        stored = self.world.all("Property", domainIdent=(item or self.image)["id"])
        values = {item["key"]: item["value"] for item in stored}
        assert len(values) == len(stored), "a property is doubled"
        return values

    def files(self):
        """By kind: heatmap, nuclei or record."""
        stored = self.world.all("AttachedFile", domainIdent=self.image["id"])
        files = {item["filename"].split("-")[1]: item for item in stored}
        assert len(files) == len(stored), "a file is doubled"
        return files

    def snapshot(self):
        return copy.deepcopy(self.world.all(*ANNOTATIONS, "Property", "AttachedFile", "Term"))

    def outcome(self):
        """What a person sees, without the ids."""
        names = {term["id"]: term["name"] for term in self.world.all("Term")}
        drawn = sorted(
            (item["_shape"].wkt, [names[term] for term in item["_terms"]]) for item in self.world.all(*ANNOTATIONS)
        )
        return drawn, self.properties(), sorted(self.files())

    def count(self, method, part):
        return sum(asked == method and part in path for asked, path in self.server.requests)


def read_slide(path, box=None):
    """The pixels of a box, by default of the whole image, and the pixel size."""
    with closing(open_slide(path)) as slide:
        return np.array(slide.read(0, box or slide.levels[0].box)), slide.mpp


def write_leica(path, without=""):
    """512 px of tissue whose corner is at (256, 128) on the glass. `without` is cut from its XML."""
    xml = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        '<collection sizeX="768000" sizeY="768000"><barcode>YQ==</barcode><image>'
        '<creationDate>2020-01-01T00:00:00Z</creationDate><device model="Leica SCN400" version="1"/>'
        '<pixels><dimension sizeX="512" sizeY="512" r="0" ifd="0"/></pixels>'
        '<view sizeX="256000" sizeY="256000" offsetX="128000" offsetY="64000"/><scanSettings>'
        "<objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>"
        "<numericalAperture>0.4</numericalAperture><illuminationSource>brightfield</illuminationSource>"
        "</illuminationSettings></scanSettings></image></collection></scn>"
    )
    return write_tiff(path, tissue(512, 512), description=re.sub(without, "", xml))


def run_capped(*arguments, **limits):
    """In a process of its own, with limits such as AS=bytes, CPU=seconds and FSIZE=bytes."""
    caps = "".join(f"resource.setrlimit(resource.RLIMIT_{name}, ({cap}, {cap}));" for name, cap in limits.items())
    code = f"import resource; {caps} from cytomine_cellularity.cli import main; main()"
    single = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}
    return subprocess.run(
        [sys.executable, "-Bc", code, *map(str, arguments)], capture_output=True, text=True, env=single
    )
