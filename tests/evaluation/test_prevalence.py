import csv
import warnings

import numpy as np
import openpyxl
import pytest
from scipy import optimize, stats

import aedfast
from aedfast.detection import windows
from aedfast.evaluation.prevalence import estimate_table
from aedfast.evaluation.stratified import Simulation, Tally
from aedfast.output import sample_table, sampling
from aedfast.output.sample_table import SampleTable

WINDOWS_PER_RECORDING = 20


def make_truth(window_count, prevalence, seed=0):
    return np.random.default_rng(seed).random(window_count) < prevalence


def make_archive(truth, separation, seed=1):
    """Return normal scores for one class. The first third of the recordings is one site."""
    margins = np.random.default_rng(seed).normal(size=len(truth)) + separation * truth - 1.5
    count = len(truth) // WINDOWS_PER_RECORDING
    names = [f"{'ridge' if 3 * i < count else 'valley'}/{i:05}.wav" for i in range(count)]
    codes, durations = windows.encode_margins(margins[:, None]), [5.0 * WINDOWS_PER_RECORDING]
    min_codes = np.array([-windows.MAX_CODE])
    return windows.ScoredArchive(names, durations * count, ["owl"], np.zeros(1), codes, min_codes)


def judge_round(table, archive, truth, n=100, seed=0):
    for row in (rows := sampling.append_round(table, archive, n, seed, {}, {})):
        row.present = str(int(truth[archive.find_window(row.filename, row.onset, row.offset)]))
        table.set_cell(row.cells, "present", row.present)
    return rows


def estimate_owl(table, **options):
    return estimate_table(table, 0.9, **options)["classes"]["owl"]


def read_records(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def write_records(path, records, **dialect):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, records[0], **dialect)
        writer.writeheader()
        writer.writerows(records)
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sample.csv"


@pytest.fixture
def table(path):
    return SampleTable(path, missing_ok=True)


@pytest.fixture
def records(table):
    """The rows of a saved table with two rounds of different scores."""
    truth = make_truth(3000, 0.2)
    judge_round(table, make_archive(truth, 1), truth, 40)
    judge_round(table, make_archive(truth, 2, seed=2), truth, 60)
    table.write()
    return read_records(table.path)


@pytest.mark.parametrize("positives", [0, 3, 20, 40])
def test_single_stratum_gives_mid_p_interval(positives):
    def solve_mid_p(level):
        def compute_excess(rate):
            binomial = stats.binom(40, rate)
            return binomial.sf(positives) + binomial.pmf(positives) / 2 - level

        has_root = compute_excess(0) * compute_excess(1) < 0
        return optimize.brentq(compute_excess, 0, 1) if has_root else positives / 40

    tally = Tally(*np.array([[10**7], [positives], [40 - positives], [0], [0], [0]]))
    actual = Simulation(tally).count_positives().compute_interval(0.9, 10**7)
    assert actual == pytest.approx(
        (positives / 40, solve_mid_p(0.05), solve_mid_p(0.95)), abs=0.007
    )


@pytest.mark.parametrize("n", [3, 30])
def test_draws_have_their_stated_probabilities(n, monkeypatch):
    monkeypatch.setattr(sampling, "BLOCK_WINDOWS", 64)
    strata = sampling.Strata(make_archive(make_truth(200, 0.1), 2).codes[:, 0])
    rng, excluded = np.random.default_rng(0), np.arange(0, 200, 7)
    counts, stated, draw_count = np.zeros(200), np.zeros(200), 1000
    for _ in range(draw_count):
        indices, stated_now = strata.draw_windows(n, rng, excluded)
        assert len(set(indices)) == n
        counts[indices] += 1
        stated[indices] = stated_now
    assert not counts[excluded].any()
    counts, stated = np.delete(counts, excluded), np.delete(stated, excluded)
    assert stated.sum() == pytest.approx(n, rel=0.02)
    deviations = np.abs(counts - draw_count * stated)
    assert (deviations <= 4.5 * np.sqrt(draw_count * stated * (1 - stated)) + 1e-6).all()


def test_estimate_is_the_horvitz_thompson_estimate(table):
    truth = make_truth(3000, 0.1)
    rows = judge_round(table, make_archive(truth, 2), truth, 300)
    weights = [1 / float(table.get_cell(row.cells, "sampling_probability")) for row in rows]
    expected = np.dot(weights, [int(row.present) for row in rows])
    assert estimate_owl(table)["count"][0] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("window_count", "prevalence", "separation", "n"),
    [(2000, 0.15, 2, 100), (2000, 0.03, 0, 100), (60_000, 0.001, 4, 100), (2000, 0.15, 2, 20)],
)
def test_intervals_cover_the_truth(path, window_count, prevalence, separation, n):
    truth = make_truth(window_count, prevalence)
    archive, covered = make_archive(truth, separation), []
    is_detected = archive.codes[:, 0] >= 0
    is_ridge = np.repeat([name[0] == "r" for name in archive.names], WINDOWS_PER_RECORDING)
    expected = [truth, truth[is_detected], is_detected[truth], truth[is_ridge]]
    for seed in range(40):
        judge_round(table := SampleTable(path, missing_ok=True), archive, truth, n, seed)
        owl = estimate_owl(table)
        actual = owl["prevalence"], owl["precision"], owl["recall"]
        intervals = zip([*actual, owl["sites"]["ridge"]["prevalence"]], expected, strict=True)
        covered.append([low <= values.mean() <= high for (_, low, high), values in intervals])
    assert np.mean(covered, 0).min() >= 0.8


def test_judging_every_window_gives_exact_figures(table):
    truth = make_truth(120, 0.3)
    judge_round(table, make_archive(truth, 1), truth, 50)
    judge_round(table, archive := make_archive(truth, 2, seed=2), truth, 500)
    owl, is_detected = estimate_owl(table), archive.codes[:, 0] >= 0
    assert len(table.rows) == 120
    assert owl["prevalence"] == pytest.approx([truth.mean()] * 3)
    assert owl["precision"] == pytest.approx([truth[is_detected].mean()] * 3)
    assert owl["recall"] == pytest.approx([is_detected[truth].mean()] * 3)
    assert owl["false_alarms_per_hour"] == pytest.approx([(is_detected & ~truth).sum() * 6] * 3)
    assert owl["sites"]["ridge"]["count"] == pytest.approx([truth[:40].sum()] * 3)
    assert len(owl["thresholds"]) > 1
    for entry in owl["thresholds"]:
        edge = round(stats.logistic.ppf(entry["threshold"]) * windows.CODES_PER_LOGIT)
        assert entry["precision"][0] == pytest.approx(truth[archive.codes[:, 0] >= edge].mean())


def test_no_positive_verdict_gives_an_upper_bound_and_no_recall(table):
    truth = make_truth(20_000, 0)
    judge_round(table, make_archive(truth, 0), truth)
    owl = estimate_owl(table)
    assert owl["prevalence"][:2] == (0, 0)
    simple_random_bound = 1 - 0.1 ** (1 / 100)  # The simulation's error is about 3%.
    assert 0.9 < owl["prevalence"][2] / simple_random_bound < 2
    assert owl["recall"] == (None, 0, 1)


def test_memorized_verdicts_do_not_inflate_precision(table):
    truth = make_truth(4000, 0.1)
    archive = make_archive(truth, 0)
    for row in judge_round(table, archive, truth, 300):
        index = archive.find_window(row.filename, row.onset, row.offset)
        archive.codes[index] = 2000 if truth[index] else -2000
    judge_round(table, archive, truth)
    _, low, high = estimate_owl(table)["precision"]
    assert low <= truth[archive.codes[:, 0] >= 0].mean() <= high < 0.4


@pytest.mark.parametrize("second_seed", [1, 2])
def test_second_round_narrows_the_interval(table, second_seed):
    truth, widths = make_truth(6000, 0.3), []
    for score_seed in (1, second_seed):
        judge_round(table, make_archive(truth, 1, score_seed), truth, 150)
        widths.append(np.diff(estimate_owl(table)["prevalence"][1:])[0])
    assert widths[1] / widths[0] == pytest.approx(0.5**0.5, abs=0.1)


def test_unjudged_round_keeps_the_earlier_estimate(table):
    truth = make_truth(2000, 0.2)
    judge_round(table, make_archive(truth, 1), truth)
    expected = estimate_owl(table)
    sampling.append_round(table, make_archive(truth, 3), 10, 0, {}, {})
    with pytest.warns(aedfast.AedfastWarning, match="10 rows are blank.*: 102, 103"):
        assert estimate_owl(table) == expected | {"blank_rows": [*range(102, 112)]}


@pytest.mark.parametrize(("cell", "key"), [("", "blank_rows"), ("?", "unsure_rows")])
@pytest.mark.parametrize("hidden_verdict", ["0", "1"])
def test_skipping_one_kind_of_verdict_widens_the_interval(table, cell, key, hidden_verdict):
    truth = make_truth(2000, 0.3)
    rows = judge_round(table, make_archive(truth, 1), truth, 200)
    skipped = [row for row in rows if row.present == hidden_verdict][5:]
    for row in skipped:
        row.present = cell
    with pytest.warns(aedfast.AedfastWarning, match=f"{len(skipped)} rows are"):
        owl = estimate_owl(table)
    assert owl[key] == [row.number for row in skipped]
    assert owl["prevalence"][1] - 0.05 < truth.mean() < owl["prevalence"][2] + 0.05


def test_table_without_verdicts_has_no_estimate(table):
    sampling.append_round(table, make_archive(make_truth(2000, 0.2), 1), 10, 0, {}, {})
    with pytest.warns(aedfast.AedfastWarning, match="blank"):
        assert estimate_owl(table)["prevalence"] == (None, 0, 1)


def test_spreadsheet_changes_keep_the_result(path, records, tmp_path):
    expected = aedfast.estimate_prevalence(path)
    records = sorted([*records, records[3]], key=lambda record: record["filename"])
    records = [{"notes": "=A1", **dict(reversed(record.items()))} for record in records]
    for record in records:
        record["present"] = {"0": "FALSE", "1": "yes"}[record["present"]]
        for name in ("onset", "offset", "score", "sampling_probability"):
            record[name] = f"{float(record[name]):.1f}".replace(".", ",")
    copy = write_records(tmp_path / "copy.csv", records, delimiter=";")
    assert aedfast.estimate_prevalence(copy) == expected
    workbook = openpyxl.Workbook()
    for cells in [["Checked in May"], [*records[0]], *([*record.values()] for record in records)]:
        workbook.active.append(cells)
    workbook.save(tmp_path / "copy.xlsx")
    assert aedfast.estimate_prevalence(tmp_path / "copy.xlsx") == expected


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda rows: [row | {"design": ""} for row in rows], "no row has a `design` cell"),
        (lambda rows: [row for row in rows if row["present"] == "1"], r"lacks \d+ of its 40 rows"),
        (lambda rows: [rows[0] | {"label": "dog"}, *rows[1:]], "row 2 .* does not match"),
        (lambda rows: [rows[0] | {"design": rows[1]["design"]}, *rows[1:]], "does not match"),
        (lambda rows: [rows[0] | {"present": "owl"}, *rows[1:]], "row 2 has 'owl' under"),
        (lambda rows: [*rows, *(rows[0] | {"present": v} for v in "01")], "disagree"),
    ],
)
def test_unrecoverable_design_raises_label_error(path, records, edit, cause):
    with pytest.raises(aedfast.LabelError, match=cause):
        aedfast.estimate_prevalence(write_records(path, edit(records)))


def test_deleting_the_last_rows_equals_leaving_them_blank(path, records):
    blank = [*records[:80], *(record | {"present": ""} for record in records[80:])]
    with warnings.catch_warnings(record=True, action="always") as caught:
        expected = aedfast.estimate_prevalence(write_records(path, blank))["classes"]["owl"]
        actual = aedfast.estimate_prevalence(write_records(path, records[:80]))["classes"]["owl"]
    assert actual == expected | {"blank_rows": [], "sites": {}}
    assert "sites cannot be estimated" in str(caught[-1].message)


def test_merged_census_keeps_sites_and_rejects_finer_patterns(table, monkeypatch):
    monkeypatch.setattr(sample_table, "MAX_CENSUS_CELL_CHARACTERS", 20)
    truth = make_truth(6000, 0.2)
    rows = judge_round(table, make_archive(truth, 1), truth, 20)
    assert max(len(table.get_cell(row.cells, "census")) for row in rows) <= 22
    sites = estimate_owl(table)["sites"]
    assert {name: site["windows"] for name, site in sites.items()} == {
        "ridge": 2000,
        "valley": 4000,
    }
    with pytest.raises(aedfast.LabelError, match="so many sites"):
        estimate_owl(table, group_pattern=r"\d+")
