from contextlib import closing

import imagecodecs
import numpy as np
import pytest
import shapely
import tifffile
from helpers import HE, tissue, write_tiff
from PIL import Image

from cytomine_cellularity.errors import CellularityError
from cytomine_cellularity.slides.grid import Grid
from cytomine_cellularity.slides.local import ArraySlide, VendorSlide, open_slide
from cytomine_cellularity.slides.slide import Box
from cytomine_cellularity.slides.tiling import plan_tiles
from cytomine_cellularity.slides.tissue import find_tissue

PART = Box(201, 33, 480, 300)


def read(path, box=PART):
    with closing(open_slide(path)) as slide:
        return np.array(slide.read(0, box)), slide.mpp


@pytest.mark.parametrize(
    "options", [{}, {"compression": "lzw"}, {"tile": None}, {"tile": None, "rowsperstrip": 7, "compression": "zlib"}]
)
def test_tiff_layouts_give_the_same_pixels(tmp_path, options):
    rgb, mpp = read(write_tiff(tmp_path / "a.TIF", HE, (0.25, 0.3), **options))
    assert np.array_equal(rgb, HE[PART.slices])
    assert mpp == pytest.approx((0.25, 0.3))


@pytest.mark.parametrize(
    "options",
    [
        {"ome": True, "metadata": {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.25}},
        {"imagej": True, "resolution": (4, 4), "metadata": {"unit": "um"}},
        {"resolution": (101600, 101600), "resolutionunit": "INCH"},
        {"description": "Aperio Image Library\n500x300|AppMag = 40|MPP = 0.2500", "metadata": None, "tile": (64, 64)},
    ],
)
def test_the_pixel_size_is_read_where_each_writer_puts_it(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", HE, photometric="rgb", **options)
    assert read(tmp_path / "a.tif")[1] == pytest.approx((0.25, 0.25))


def test_planes_are_interleaved(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(HE, 2, 0), photometric="rgb", planarconfig="separate")
    rgb, mpp = read(tmp_path / "a.tif")
    assert np.array_equal(rgb, HE[PART.slices])
    assert mpp is None


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_transparent_means_unscanned(tmp_path, name):
    rgba = np.dstack([HE, np.full(HE.shape[:2], 255, np.uint8)])
    rgba[:, :250] = 0
    Image.fromarray(rgba).save(tmp_path / name)
    rgb, _ = read(tmp_path / name, Box(0, 0, 500, 300))
    assert (rgb[:, :250] == 255).all()
    assert np.array_equal(rgb[:, 250:], HE[:, 250:])


def test_direct_decoding_equals_openslide(tmp_path):
    path = write_tiff(tmp_path / "a.tif", tissue(1024, 768), downsamples=(1, 2), compression="jpeg")
    with closing(open_slide(path)) as direct, closing(VendorSlide(path)) as vendor:
        assert direct.levels == vendor.levels
        assert direct.mpp == pytest.approx(vendor.mpp)
        for level in (0, 1):
            assert np.abs(direct.read(level, PART).astype(int) - vendor.read(level, PART)).mean() < 1


@pytest.mark.parametrize(
    ("name", "write", "complaint"),
    [
        ("a.png", lambda path: Image.fromarray(HE[..., 0]).save(path), "grey"),
        ("a.tif", lambda path: tifffile.imwrite(path, HE[..., 0]), "not an RGB picture"),
        ("a.tif", lambda path: tifffile.imwrite(path, HE.astype(np.uint16), photometric="rgb"), "16 bits"),
        ("a.tif", lambda path: tifffile.imwrite(path, np.stack([HE, HE]), photometric="rgb"), "stack"),
        ("a.tif", lambda path: path.write_bytes(write_tiff(path, HE).read_bytes()[:-5000]), "truncated"),
        ("a.jpg", lambda path: path.write_bytes(b""), "damaged"),
    ],
)
def test_what_cannot_be_analysed_is_named(tmp_path, name, write, complaint):
    write(tmp_path / name)
    with pytest.raises(CellularityError, match=complaint):
        open_slide(tmp_path / name)


@pytest.mark.parametrize("mpp", [0.164, 0.2527, 0.33, 0.5056])
def test_a_grid_pixel_is_the_same_in_every_tile(mpp):
    grid = Grid(ArraySlide(tissue(1200, 900)), (mpp, mpp), 0.5)
    large, small = Box(-64, -64, 416, 320), Box(96, 32, 224, 192)
    assert np.abs(grid.read(large)[small.relative_to(large).slices].astype(int) - grid.read(small)).max() <= 1
    assert grid.mpp == pytest.approx([0.5, 0.5], rel=0.03)


@pytest.mark.parametrize("seed", range(5))
def test_every_searched_point_has_one_owner(seed):
    rng = np.random.default_rng(seed)
    frame = Box(0, 0, *rng.integers(300, 3000, 2).tolist())
    blobs = shapely.buffer(shapely.points(rng.random((8, 2)) * frame[2:]), rng.uniform(5, 400, 8))
    searched = shapely.union_all(blobs).intersection(shapely.box(*frame))
    cores = [shapely.box(*tile.core) for tile in plan_tiles(searched, [], frame, int(rng.integers(32, 900)), 64)]
    assert shapely.union_all(cores).covers(searched)
    assert shapely.area(cores).sum() == shapely.union_all(cores).area


def test_fat_is_closed_in_but_a_wide_hole_is_not():
    overview = np.full((200, 400, 3), 238, np.uint8)  # 8 µm a pixel
    overview[20:180, 20:380] = (220, 140, 190)
    overview[60:72, 60:72] = overview[40:160, 200:320] = 238
    found = find_tissue(overview, Box(0, 0, 6400, 3200), (0.5, 0.5))
    assert found.bounds == (320, 320, 6080, 2880)
    assert found.contains(shapely.Point(66 * 16, 66 * 16))
    assert not found.contains(shapely.Point(260 * 16, 100 * 16))


@pytest.mark.parametrize("colour", [(222, 200, 192), (235, 215, 228), (70, 50, 120)], ids=["orange", "pale", "blue"])
def test_any_shade_of_stain_is_tissue(colour):
    assert find_tissue(np.full((50, 50, 3), colour, np.uint8), Box(0, 0, 800, 800), (0.5, 0.5)).area == 800**2


def test_a_vendor_slide_starts_at_its_scanned_area_as_in_qupath(tmp_path):
    leica = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        '<collection sizeX="768000" sizeY="768000"><barcode>YQ==</barcode><image>'
        '<creationDate>2020-01-01T00:00:00Z</creationDate><device model="Leica SCN400" version="1"/>'
        '<pixels><dimension sizeX="512" sizeY="512" r="0" ifd="0"/></pixels>'
        '<view sizeX="256000" sizeY="256000" offsetX="128000" offsetY="64000"/><scanSettings>'
        "<objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>"
        "<numericalAperture>0.4</numericalAperture><illuminationSource>brightfield</illuminationSource>"
        "</illuminationSettings></scanSettings></image></collection></scn>"
    )
    with closing(open_slide(write_tiff(tmp_path / "a.scn", tissue(512, 512), description=leica))) as slide:
        assert slide.levels[0].box == (0, 0, 512, 512)
        assert np.array_equal(slide.read(0, PART), HE[PART.slices])


def test_aperio_jpeg_2000_in_ycbcr_is_converted(tmp_path):
    ycbcr = np.asarray(Image.fromarray(HE[:256, :256]).convert("YCbCr"))
    tile = imagecodecs.jpeg2k_encode(ycbcr, codecformat="J2K", mct=False, reversible=True)
    layout = {"shape": ycbcr.shape, "dtype": "u1", "tile": (256, 256), "compression": 33003, "photometric": "rgb"}
    tifffile.imwrite(tmp_path / "a.svs", iter([tile]), description="Aperio\n|MPP = 0.5", metadata=None, **layout)
    assert np.abs(read(tmp_path / "a.svs", Box(0, 0, 256, 256))[0].astype(int) - HE[:256, :256]).mean() < 2
