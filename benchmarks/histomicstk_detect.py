"""Runs in HistomicsTK's environment. Prints the CPU seconds and count of its nucleus detection on a saved array.

The steps and settings are those of its NucleiDetection command, without reading tiles or tracing outlines.
"""

import json
import sys
import time
from typing import Any

import numpy as np
from histomicstk.preprocessing import color_conversion, color_deconvolution, color_normalization
from histomicstk.segmentation import nuclear

TILE_PX = 1024
REFERENCE_MEAN, REFERENCE_SPREAD = [8.63234435, -0.11501964, 0.03868433], [0.57506023, 0.10403329, 0.01364062]
STAINS = np.array([color_deconvolution.stain_color_map[name] for name in ("hematoxylin", "eosin", "null")]).T


def count_nuclei(tile: Any, mean: Any, spread: Any) -> int:
    normalised = color_normalization.reinhard(tile, REFERENCE_MEAN, REFERENCE_SPREAD, src_mu=mean, src_sigma=spread)
    stain = color_deconvolution.color_deconvolution(normalised, STAINS).Stains[:, :, 0].astype(float)
    labels = nuclear.detect_nuclei_kofahi(stain, stain < 60, 6, 20, 80, 10)
    return int(np.count_nonzero(np.bincount(labels.ravel().astype(int))[1:]))


if __name__ == "__main__":
    rgb = np.load(sys.argv[1])
    statistics = color_conversion.lab_mean_std(rgb)
    count_nuclei(rgb[:256, :256], *statistics)  # its late imports are not charged to it
    start = time.process_time()
    corners = [(y, x) for y in range(0, rgb.shape[0], TILE_PX) for x in range(0, rgb.shape[1], TILE_PX)]
    count = sum(count_nuclei(rgb[y : y + TILE_PX, x : x + TILE_PX], *statistics) for y, x in corners)
    print(json.dumps([time.process_time() - start, count]))
