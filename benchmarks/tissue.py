"""How well `train` learns a lab's tissue from a region or a diagnosis on each of a few fields.

usage: python benchmarks/tissue.py BACH
BACH holds images.csv and images/. Half of each lesion's `tune` fields can be learned, and the other half is scored.
"""

import json
import tempfile
import time
import zlib
from dataclasses import astuple, replace
from pathlib import Path

import click
import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from cytomine_cellularity.analysis.measure import measure
from cytomine_cellularity.analysis.scan import Parallelism
from cytomine_cellularity.analysis.score import Calibration, score
from cytomine_cellularity.analysis.verdict import ADEQUATE, INADEQUATE, USUAL_CRITERIA
from cytomine_cellularity.commands.local import FileInputs, LocalFiles
from cytomine_cellularity.commands.source_sink import Sink
from cytomine_cellularity.commands.train import train
from cytomine_cellularity.methods.network import Network
from cytomine_cellularity.methods.network.tissue import Seams
from cytomine_cellularity.methods.nuclei import Nuclei
from cytomine_cellularity.model import Model, load_model
from cytomine_cellularity.slides.local import open_slide
from cytomine_cellularity.slides.slide import Box, Rgb
from cytomine_cellularity.training.outcome import Training

ONE_WORKER = Parallelism(1, 2048)
FOUND: dict[tuple[int, Box], Nuclei] = {}


class RememberingNetwork(Network):
    """Training leaves the networks as they are, so they need to see each tile only once."""

    def find_nuclei(self, rgb: Rgb, window: Box, slide_size: NDArray[np.float64], seams: Seams) -> Nuclei:
        if (key := (zlib.crc32(rgb.tobytes()), window)) not in FOUND:
            FOUND[key] = super().find_nuclei(rgb, window, slide_size, seams)
        return FOUND[key]


def trained(shipped: Model, fields: pd.DataFrame, with_regions: bool) -> Training:
    """BACH has no outlines, so a field's region is all of it."""
    with tempfile.TemporaryDirectory() as scratch:
        manifest = Path(scratch, "manifest.csv")
        fields[["image", "mpp"] + ["diagnosis"] * (not with_regions)].to_csv(manifest, index=False)
        for field in fields.to_dict("records"):
            outline = shapely.geometry.mapping(shapely.box(0, 0, field["width"], field["height"]))
            region = {
                "type": "Feature",
                "geometry": outline,
                "properties": {"classification": {"name": field["diagnosis"]}},
            }
            Path(scratch, f"{field['image']}.geojson").write_text(json.dumps(region))
        inputs = FileInputs(list(fields.path), manifest=manifest, annotations=Path(scratch) if with_regions else None)
        return train(LocalFiles(inputs, shipped, ONE_WORKER), Sink(None, lambda *_: None))


def figures(model: Model, fields: pd.DataFrame) -> dict[str, float]:
    """A field without nuclei counts as one without tumour."""
    measurements = (
        measure(open_slide(path), (mpp, mpp), model, [], ONE_WORKER)
        for path, mpp in zip(fields.path, fields.mpp, strict=True)
    )
    scores = [score(found, [], USUAL_CRITERIA, Calibration.of(model)).scores for found in measurements]
    purity = np.array([getattr(each, "purity", 0) or 0 for each in scores])
    verdict, cancer = np.array([getattr(each, "verdict", "") for each in scores]), fields.diagnosis == "malignant"
    return {
        "AUC": roc_auc_score(cancer, purity),
        "purity without tumour": purity[~cancer].mean(),
        "purity with tumour": purity[cancer].mean(),
        "tumour-free adequate": (verdict[~cancer] == ADEQUATE).mean(),
        "cancers adequate": (verdict[cancer] == ADEQUATE).mean(),
        "cancers inadequate": (verdict[cancer] == INADEQUATE).mean(),
    }


@click.command()
@click.argument("bach", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(bach: Path) -> None:
    fields = pd.read_csv(bach / "images.csv").query("split == 'tune'").sample(frac=1, random_state=0)
    fields["path"] = [bach / "images" / f"{name}.jpg" for name in fields.image]
    rank, shipped = fields.groupby("lesion").cumcount(), load_model()
    shipped, scored = replace(shipped, method=RememberingNetwork(*astuple(shipped.method))), fields[rank >= 25]
    rows = {"shipped": figures(shipped, scored)}
    for name, taught, with_regions in (
        ("20 regions", fields[rank < 5], True),
        ("100 regions", fields[rank < 25], True),
        ("20 diagnoses", fields[rank < 5], False),
        ("10 tumour-free diagnoses", fields[(rank < 5) & (fields.diagnosis == "benign")], False),
    ):
        training = trained(shipped, taught, with_regions)
        rows[name] = figures(training.model, scored) | {"recommended": training.is_better}
        click.echo(training.summary(f"\n{name}: doubt {training.model.doubt}, {time.process_time():.0f} CPU s so far"))
    click.echo(pd.DataFrame.from_dict(rows, "index").round(3).to_string())


if __name__ == "__main__":
    main()
