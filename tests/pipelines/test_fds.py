"""Reading FDS output, and the `masks` command."""

import csv
import math
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from plumeforge import InputError, masks
from plumeforge.models.physics.volume import compute_contour_mask, measure_top_and_lean
from plumeforge.pipelines.simulation.fds.cases import FdsCase, find_cases
from plumeforge.pipelines.simulation.outlines import compute_silhouette, select_most_distinct
from tests.pipelines.fds_output import CaseWriter, create_field
from tests.support import ROOT

FRAMES = [(0, 0.0), (1, 1e-3)]
SOOT_EXTINCTION = 8.7  # Of the last of FRAMES, in 1/m.
both_output_kinds = pytest.mark.parametrize("add_output", [CaseWriter.add_smoke3d, CaseWriter.add_slice])


@pytest.fixture
def case_directory(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/stretched", tmp_path / "case")


def open_case(directory, source="auto"):
    return FdsCase(find_cases(directory)[0], source)


def assert_last_extinction(directory, expected, source="auto"):
    actual = list(open_case(directory, source))[-1].extinction.numpy()
    np.testing.assert_allclose(actual, create_field(expected), rtol=1e-5)


def test_masks_rise_in_time_order_and_leave_the_case_unchanged(case_directory, tmp_path):
    original_files = {path: path.read_bytes() for path in case_directory.iterdir()}
    images = [np.asarray(Image.open(path)) for path in sorted(masks(case_directory, tmp_path / "out"))]
    top_rows = [image.any(axis=1).argmax() for image in images]
    assert len(images) == 15
    assert set(np.unique(images)) == {0, 255}
    assert top_rows[:8] == sorted(top_rows[:8], reverse=True) and top_rows[0] > top_rows[7]
    assert {path: path.read_bytes() for path in case_directory.iterdir()} == original_files


def test_masks_apply_soft_fade_and_keep(case_directory, tmp_path):
    paths = masks(case_directory, tmp_path / "out", azimuth_deg=40, elevation_deg=10, soft=True, fade=True, keep=4)
    last_image = np.asarray(Image.open(paths[-1]))
    assert len(paths) == 4
    assert len(np.unique(last_image)) > 20
    assert not last_image[0].any()


@pytest.mark.parametrize(
    ("options", "flag"),
    [({"size_px": 10**8}, "--size"), ({"azimuth_deg": math.nan}, "--azimuth"), ({"source": "iso"}, "--source")],
)
def test_masks_reject_invalid_options(case_directory, tmp_path, options, flag):
    with pytest.raises(InputError, match=flag):
        masks(case_directory, tmp_path / "out", **options)


def test_select_most_distinct_skips_scaled_duplicates():
    silhouettes = [compute_silhouette(np.ones(shape, np.float32)) for shape in [(4, 20), (20, 4), (20, 4), (40, 8)]]
    assert select_most_distinct(silhouettes, 2) == [0, 3]


@both_output_kinds
@pytest.mark.parametrize(
    ("times_s", "expected_records"),
    [
        ([0, 1, 2, 3, 2, 3, 4], [0, 1, 4, 5, 6]),
        ([0, 1, 2, 2, 3], [0, 1, 3, 4]),
        ([0, 1, 2, 3, 4, 2], [0, 1, 5]),  # The restarted run was stopped earlier than the first.
        ([0, 1, 2, 3, 2.03, 3.01], [0, 1, 4, 5]),  # Its time steps differ.
        ([0, 1, 2, 1, 2, 3, 3, 4], [0, 3, 4, 6, 7]),
        ([0, 1, 2, 2.02], [0, 1, 2, 3]),  # A final frame at T_END is no restart.
    ],
)
def test_restart_supersedes_earlier_records(tmp_path, add_output, times_s, expected_records):
    add_output(CaseWriter(tmp_path), [(time_s, record / 8700) for record, time_s in enumerate(times_s)])
    case = open_case(tmp_path)
    assert case.times_s == pytest.approx([times_s[record] for record in expected_records])
    assert [float(volume.extinction.max()) for volume in case] == pytest.approx(expected_records)


@both_output_kinds
def test_restart_aligns_meshes_that_stopped_at_different_frames(tmp_path, add_output):
    writer = CaseWriter(tmp_path, mesh_count=2)
    for mesh_number, times_s in [(1, [0, 1, 2, 3, 2, 3, 4]), (2, [0, 1, 2, 2, 3, 4])]:
        add_output(writer, [(time_s, time_s / 8700) for time_s in times_s], mesh_number=mesh_number)
    values = [volume.extinction[1, 0, [4, 9]].tolist() for volume in open_case(tmp_path)]
    np.testing.assert_allclose(values, [[time_s, time_s] for time_s in range(5)], rtol=1e-5)


@both_output_kinds
@pytest.mark.parametrize("results_dir", ["results/", "./a b/c/", "../sibling/", "{tmp_path}/absolute/"])
def test_results_dir_is_followed(tmp_path, add_output, results_dir):
    add_output(CaseWriter(tmp_path / "case"), FRAMES, results_dir=results_dir.format(tmp_path=tmp_path))
    assert_last_extinction(tmp_path / "case", SOOT_EXTINCTION)


@pytest.mark.parametrize("actual_dir", ["results/", ""])
@pytest.mark.parametrize("listed_dir", ["results/", "results\\", "C:\\runs\\results\\", "/scratch/job/results/"])
def test_results_dir_from_another_machine_is_found_in_the_case_directory(tmp_path, listed_dir, actual_dir):
    writer = CaseWriter(tmp_path)
    writer.add_smoke3d(FRAMES, results_dir=actual_dir)
    index = writer.smv_path.read_text().replace(f"{actual_dir}plume_1", f"{listed_dir}plume_1")
    writer.smv_path.write_text(index, newline="\r\n")
    assert_last_extinction(tmp_path, SOOT_EXTINCTION)


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ([("Wood Ash DENSITY", 4000)], 4.0),
        ([("ASH DENSITY", ""), ("CARBON DIOXIDE DENSITY", "")], 8.7),
        ([("MY SMOKE DENSITY", 0)], 8.7),
        ([("SOOT MASS FRACTION", 8700)], 8.7 * 1.2),
        ([("CARBON DIOXIDE DENSITY", 0), ("HRRPUV", 0), ("ASH DENSITY", 4000)], 4.0),
        ([("SOOT DENSITY", 8700), ("ASH DENSITY", 4000)], 12.7),
        ([("SOOT DENSITY", 8700), ("SOOT MASS FRACTION", 8700), ("PRODUCTS DENSITY", 100)], 8.7),
    ],
)
def test_smoke3d_sums_light_absorbing_species_once(tmp_path, outputs, expected):
    writer = CaseWriter(tmp_path)
    for label, coefficient in outputs:
        writer.add_smoke3d(FRAMES, label, coefficient)
    assert_last_extinction(tmp_path, expected)


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("SOOT EXTINCTION COEFFICIENT", 2),
        ("EXTINCTION COEFFICIENT", 2),
        ("WOOD ASH EXTINCTION COEFFICIEN", 2),
        ("SOOT OPTICAL DENSITY", 2 * math.log(10)),
        ("wood smoke DENSITY", 2 * 8700),
    ],
)
def test_slice_quantities_convert_to_extinction(tmp_path, label, expected):
    writer = CaseWriter(tmp_path)
    writer.add_slice([(0, 1.2)], "DENSITY")
    writer.add_slice([(0, 2)], label)
    assert_last_extinction(tmp_path, expected)


def test_density_slice_uses_the_coefficient_that_smoke3d_states(tmp_path):
    writer = CaseWriter(tmp_path)
    writer.add_smoke3d([(0, 0.0)], "ASH DENSITY", 4000)
    writer.add_slice(FRAMES, "ASH DENSITY")
    assert_last_extinction(tmp_path, 4.0, "slice")


def test_cell_centred_slice_drops_ghost_cells(tmp_path):
    CaseWriter(tmp_path).add_slice([(0, 2)], "SOOT EXTINCTION COEFFICIENT", keyword="SLCC")
    volume = open_case(tmp_path).read_volume(0)
    assert volume.origin_m == (0.25, 0.25, 0.25)
    np.testing.assert_array_equal(volume.extinction, create_field(2)[1:, 1:, 1:])


def test_case_without_smoke_lists_its_outputs(tmp_path):
    writer = CaseWriter(tmp_path)
    writer.add_smoke3d(FRAMES, "CARBON DIOXIDE DENSITY", 0)
    writer.add_slice(FRAMES, "TEMPERATURE")
    with pytest.raises(InputError, match=r"has no smoke.*CARBON DIOXIDE DENSITY \(smoke3d\), TEMPERATURE \(slice\)"):
        open_case(tmp_path)


def test_masks_read_names_that_are_not_utf8(tmp_path):
    name = os.fsdecode("forêt".encode("latin-1"))
    CaseWriter(tmp_path / name, name).add_smoke3d(FRAMES, results_dir=f"{name}/")
    assert [path.name for path in masks(tmp_path / name, tmp_path / "out")] == ["for\ufffdt-00001.png"]


@pytest.mark.parametrize(
    ("file_name", "damage"),
    [
        ("stretched_1_1.s3d", None),
        ("stretched_1_1.s3d", lambda data: data[:-300]),
        ("stretched_1_1.s3d", lambda data: data[:-300] + bytes(300)),
        ("stretched_1_1.s3d.sz", None),
        ("stretched_1_1.s3d.sz", lambda data: data[:-8]),
        ("stretched_1_1.s3d.sz", lambda data: b"".join(data.splitlines(keepends=True)[:-2])),
        ("stretched_1_1.s3d.sz", lambda data: data.replace(b"3.10924312E-04", b"NaN")),
        ("stretched_1_1.s3d.sz", lambda data: b"1\n0.0 3825\n"),
        ("stretched.smv", lambda data: data[: data.index(b"TRNZ") + 100]),
        ("stretched.smv", lambda data: b""),
    ],
)
def test_damaged_output_is_rejected_by_file_name(case_directory, tmp_path, file_name, damage):
    path = case_directory / file_name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(InputError, match=f"{file_name}: damaged"):
        masks(case_directory, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("value", "end"), [(1.0, -10), (math.nan, None)])
def test_damaged_slice_is_rejected_by_file_name(tmp_path, value, end):
    path = CaseWriter(tmp_path).add_slice([(0, value)])
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(InputError, match=f"{path.name}: damaged"):
        list(open_case(tmp_path))


def test_index_that_lacks_a_mesh_entry_is_rejected(tmp_path):
    CaseWriter(tmp_path, mesh_count=2).add_smoke3d(FRAMES)
    with pytest.raises(InputError, match=r"plume\.smv: damaged.*mesh 2"):
        open_case(tmp_path)


def test_oversized_grid_is_rejected(tmp_path):
    (tmp_path / "large.smv").write_text("GRID\n 9000 9000 9000\n")
    with pytest.raises(InputError, match="over the limit"):
        open_case(tmp_path)


def test_smoke3d_values_match_fdsreader(case_directory):
    import fdsreader

    expected = fdsreader.Simulation(str(case_directory)).smoke_3d[0].subsmokes[0].to_physical() * 8700
    [reader] = open_case(case_directory).blocks
    np.testing.assert_allclose([reader.read_extinction(index) for index in range(16)], expected, rtol=1e-5)


def test_smoke3d_and_slice_masks_agree(data):
    smoke3d_case = open_case(data / "fds/wind05", "smoke3d")
    slice_case = open_case(data / "fds/wind05", "slice")
    first_column = round((slice_case.axes_m[0][0] - smoke3d_case.axes_m[0][0]) / smoke3d_case.spacing_m)
    smoke3d_masks, slice_masks = (
        np.array([compute_contour_mask(volume.compute_opacity().numpy()) for volume in case][1:])
        for case in (smoke3d_case, slice_case)
    )
    intersections = (smoke3d_masks[..., first_column:] & slice_masks).sum(axis=(1, 2))
    unions = (smoke3d_masks[..., first_column:] | slice_masks).sum(axis=(1, 2))
    assert intersections.sum() / unions.sum() >= 0.95
    assert (intersections / unions).min() > 0.93  # SMOKE3D has only 8 bits.


@pytest.mark.parametrize("name", ["wind0", "wind05", "wind1", "fine"])
def test_top_and_lean_match_the_reference(data, name):
    case = open_case(data / "fds" / name)
    with (data / "fds/reference.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["case"] == name]
    assert rows
    for row in rows:
        top_m, lean_deg = measure_top_and_lean(case.read_volume(int(row["frame"])))
        assert top_m == pytest.approx(float(row["top_m"]), abs=case.spacing_m + 1e-4)
        assert lean_deg == pytest.approx(float(row["lean_deg"]), abs=2)


@pytest.mark.parametrize("name", ["multi4_fds6101", "killed"])
def test_older_version_and_killed_run_have_the_same_soot(data, name):
    expected = open_case(data / "fds/multi4").read_volume(6).extinction
    actual = open_case(data / "fds" / name).read_volume(6).extinction
    assert actual.shape == expected.shape == (29, 17, 29)
    assert float(actual.sum()) == pytest.approx(float(expected.sum()), rel=0.1)


def test_killed_run_has_the_frames_common_to_all_meshes(data):
    assert len(open_case(data / "fds/killed").times_s) == 15


def test_version_0_codes_are_opacity_over_one_cell(tmp_path):
    path = CaseWriter(tmp_path).add_smoke3d([(0, 1.0)])
    path.write_bytes(path.read_bytes().replace(b"\xfe", b"\x7f"))  # 127 of 254.
    table_path = path.with_suffix(".s3d.sz")
    table_path.write_text(table_path.read_text().replace("1\n", "0\n", 1))
    assert_last_extinction(tmp_path, math.log(2) / 0.5)


def test_old_third_party_output_is_read(data, tmp_path):
    assert masks(data / "fds/third-party/smoke_sensor_multimesh", tmp_path / "smoky", keep=1)
    with pytest.raises(InputError, match="has no smoke"):
        masks(data / "fds/third-party/steckler", tmp_path / "clean")
