import csv
import re
import shutil
from collections import Counter

import pytest
import soundfile
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

import aedfast
from aedfast.labels.annotations import invert_intervals
from aedfast.report.cards import Player
from aedfast.report.page import write_report
from tests.report.conftest import NAMES

HEADINGS = ("filename", "onset", "offset", "label", "present")
TOP = "#detections .clip"


@pytest.fixture(scope="module")
def report(scene, swapped, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    write_report(scene.detector, scene.paths, path, reference=swapped, n_clips=2, clock=True)
    return path


@pytest.fixture
def tab(browser, report):
    browser.driver.get(report.as_uri())
    yield browser
    browser.run_script("localStorage.clear()")
    assert browser.get_console_errors() == []


def get_verdicts(tab):
    tab.wait_until_idle()
    return [kind for kind in tab.map_elements(TOP, "e.dataset.judged") if kind]


def save_verdicts(tab):
    """Return the downloaded table's path, and its rows as a set."""
    tab.find_one("#save").click()
    path = tab.wait_for_download("verdicts.csv")
    header, *rows = map(tuple, csv.reader(path.read_text("utf-8-sig").splitlines()))
    assert (header, len(rows)) == (HEADINGS, len({*rows}))
    return path, {*rows}


def is_playing(tab, article):
    return not tab.find_one("audio", article).get_property("paused")


def test_page_escapes_names_and_is_self_contained(tab, scene):
    assert tab.map_elements("#classes .chip") == sorted(NAMES.values())
    assert {*tab.map_elements(".clip bdi")} <= {
        f"{path.parent.name}/{path.name}" for path in scene.paths
    }
    assert tab.map_elements(f"{TOP} .chip") == sorted([*NAMES.values()] * 2)
    assert (tab.find_all("#odd"), len(tab.find_all("script"))) == ([], 1)
    assert all(
        tab.map_elements("[src],[href]", "/^(data:|#)/.test(e.src || e.getAttribute('href'))")
    )
    assert min(tab.map_elements("img", "e.naturalWidth")) > 100


def test_top_clips_show_boxes_and_play(tab, scene):
    events = [event for path in scene.paths for event in scene.detector.detect(path)]
    events.sort(key=lambda event: -event.score)
    best = [e for name in scene.detector.classes_ for e in [x for x in events if x[2] == name][:2]]
    box_times_script = """{
        const { start, stop } = e.closest(".viewer").dataset;
        const [box, all] = [e, e.parentElement].map((each) => each.getBoundingClientRect());
        const time = (x) => +start + (stop - start) * (x - all.left) / all.width;
        return [time(box.left), time(box.right)];
    }"""
    for box, event in zip(tab.map_elements(f"{TOP} .box", box_times_script), best, strict=True):
        assert box == pytest.approx(event[:2], abs=0.03)
    first, second = tab.find_all(TOP)[:2]
    for clip in (first, second):
        tab.find_one(".play", clip).click()
        audio = tab.find_one("audio", clip)
        tab.wait_until(lambda a=audio: a.get_property("currentTime"))
        assert audio.get_property("duration") == pytest.approx(5, abs=0.2)
    assert not is_playing(tab, first)


def test_confusions_are_listed_and_table_sorts(tab):
    assert tab.map_elements(".confusions tbody tr:first-child .chip") == [
        NAMES["rattle"],
        NAMES["horn"],
    ]
    assert NAMES["horn"] in tab.map_elements("[data-title='the false alarms'] .chip")
    assert tab.map_elements("[data-title='the misses'] .chip")[0] == NAMES["rattle"]
    assert len(tab.find_all("#curves polyline")) == 2
    assert tab.map_elements("#classes dt") == tab.map_elements("#classes .sort")[1:]
    for descending in (True, False):
        tab.find_all("#classes .sort")[5].click()
        counts = [*map(int, tab.map_elements("#classes tbody td:nth-child(6)"))]
        assert counts == sorted({*counts}, reverse=descending)
    tab.find_all("#classes .sort")[6].click()
    assert (
        tab.map_elements("#classes tbody .chip")[-1] == NAMES["horn"]
    )  # unlabelled, so it has no AP


def test_verdicts_persist_and_round_trip_through_csv(tab, scene):
    clips = tab.map_elements(TOP, "JSON.parse(e.dataset.clip)")
    right_button = tab.find_one(f"{TOP} [data-verdict=right]")
    tab.run_script("arguments[0].scrollIntoView()", right_button)
    ActionChains(tab.driver, duration=0).double_click(right_button).perform()
    tab.press_keys(Keys.RIGHT, "w")
    assert "last clip of" in tab.find_one("#notice").text  # and the keys have not moved on
    tab.press_keys(Keys.RIGHT, "u", "o", "Eule, groß", Keys.ENTER)
    tab.wait_until(lambda: len(get_verdicts(tab)) == 4)
    tab.press_keys(Keys.RIGHT, "r", "w", "z", Keys.LEFT, Keys.DELETE)
    tab.driver.refresh()
    assert get_verdicts(tab) == ["right", "wrong", "unsure", "other"]
    assert tab.find_one("#verdict-counts").text == "1 right, 1 wrong, 1 unsure, 1 other"
    saved, rows = save_verdicts(tab)
    expected_cells = {("'=1+1", "?"), ("'=1+1", "0"), ("Eule, groß", "1")}
    assert {row[3:] for row in rows if row[3] != NAMES["horn"]} == expected_cells
    labels = aedfast.read_labels(saved, scene.paths[0].parents[1])
    names = [f"{path.parent.name}/{path.name}" for path in labels.paths]
    clip_keys = [(c["file"], c["onset"], c["offset"], c["label"]) for c in clips]
    present = {(n, *e[:3]) for n, events in zip(names, labels.events, strict=True) for e in events}
    assert present == {clip_keys[0], (*clip_keys[3][:3], "Eule, groß")}
    assert {
        (name, *interval, label)
        for name, unchecked in zip(names, labels.unchecked, strict=True)
        for label, intervals in unchecked.items()
        for interval in invert_intervals(intervals)
    } == {clip_keys[1], clip_keys[3]}

    tab.run_script("localStorage.clear()")
    tab.driver.refresh()
    tab.find_one("#verdict-file").send_keys(str(saved))
    tab.wait_until(lambda: get_verdicts(tab) == ["right", "wrong", "unsure", "wrong"])
    assert save_verdicts(tab)[1] == rows


def test_load_then_save_keeps_every_row(tab, tmp_path):
    first, second = tab.map_elements(TOP, "JSON.parse(e.dataset.clip)")[:2]
    keys = [
        (
            f"'{c['file']}" if c["file"][0] == "=" else c["file"],
            f"{c['onset']:.3f}",
            f"{c['offset']:.3f}",
        )
        for c in (first, second)
    ]
    rows = {
        (*keys[0], first["label"], "0"),
        (*keys[0], "owl", "1"),
        (*keys[0], "frog", "1"),
        (keys[0][0], "0.12345", "0.500", first["label"], "?"),  # it has no card
        ("other/recording.wav", "1.000", "2.000", "owl", "0"),
    }
    table = tmp_path / "earlier.csv"

    def load_rows(table_rows):
        with table.open("w", newline="") as file:
            csv.writer(file).writerows([HEADINGS, *table_rows])
        tab.find_one("#verdict-file").send_keys(str(table))
        return tab.wait_until(lambda: tab.find_one("#notice").text)

    tab.find_all(f"{TOP} [data-verdict=right]")[1].click()
    notice = load_rows([*rows, (*keys[1], second["label"], "0")])
    assert re.fullmatch("New rows from earlier.csv: 5. Rows that differ .*: 1.", notice)
    tab.driver.refresh()
    assert "row 3 of earlier.csv" in load_rows([("a", 1, 2, "b", 1), ("a", "1,5", 2, "b", 1)])
    assert get_verdicts(tab) == ["wrong", "right"]
    assert save_verdicts(tab)[1] == rows | {(*keys[1], second["label"], "1")}


def test_keys_work_after_click_on_save(tab):
    tab.find_one(f"{TOP} [data-verdict=right]").click()
    tab.wait_until_idle()
    save_verdicts(tab)
    tab.press_keys("w")
    assert get_verdicts(tab) == ["wrong"]


def test_undo_keeps_later_verdict_of_other_tab(tab, report):
    tab.find_one(f"{TOP} [data-verdict=right]").click()
    tab.wait_until_idle()
    with tab.open_second_tab(report.as_uri()):
        tab.wait_until(lambda: get_verdicts(tab) == ["right"])
        tab.find_one(f"{TOP} [data-verdict=wrong]").click()
        tab.wait_until_idle()
    tab.wait_until(lambda: get_verdicts(tab) == ["wrong"])
    tab.press_keys("z")
    assert get_verdicts(tab) == ["wrong"]
    assert tab.find_one("#notice").text.startswith("Not undone")
    assert [row[4] for row in save_verdicts(tab)[1]] == ["0"]


def test_verdicts_are_keyed_by_recording_and_interval(tab, report, scene, tmp_path, monkeypatch):
    path = tmp_path / "r.html"
    tab.driver.get(shutil.copy(report, path).as_uri())
    with tab.open_second_tab(path.as_uri()):
        tab.find_all(f"{TOP} [data-verdict=wrong]")[1].click()
    tab.find_one(f"{TOP} [data-verdict=right]").click()
    tab.wait_until(lambda: get_verdicts(tab) == ["right", "wrong"])
    if tab.name == "chromium":  # Firefox gives each file a store of its own
        tab.driver.get(report.as_uri())
        assert get_verdicts(tab) == ["right", "wrong"]
    # The regenerated page has other audio bytes, and no card for the second verdict.
    encode_mp3 = Player.encode_mp3
    monkeypatch.setattr(Player, "encode_mp3", lambda *args: encode_mp3(*args) + b"\0")
    write_report(scene.detector, scene.paths, path, n_clips=1)
    tab.driver.get(path.as_uri())
    assert get_verdicts(tab) == ["right"]
    assert sorted(row[4] for row in save_verdicts(tab)[1]) == ["0", "1"]
    # The same names and nearly the same events, but other samples.
    inverted_recordings = {
        f"{p.parent.name}/{p.name}": (-soundfile.read(p)[0], 16_000) for p in scene.paths
    }
    write_report(scene.detector, inverted_recordings, path, n_clips=2)
    tab.driver.get(path.as_uri())
    assert (len(tab.find_all(TOP)), get_verdicts(tab)) == (6, [])
    assert not tab.find_one("#save").is_enabled()


def test_overview_shows_time_and_space_key_pauses(tab):
    tab.press_keys(Keys.RIGHT)
    assert tab.run_script("return [scrollY, document.activeElement.tagName]") == [0, "BODY"]
    timeline = tab.find_one(".overview")
    tab.find_one(".picture", timeline).click()  # in its middle
    tab.wait_until(lambda: tab.find_one("audio", timeline).get_property("currentTime") > 4.9)
    scrolled = tab.run_script("return scrollY")
    tab.press_keys(Keys.SPACE)
    assert (is_playing(tab, timeline), tab.run_script("return scrollY")) == (False, scrolled)
    assert re.fullmatch(r"0:0(\d\.\d\d) · 0\d:00:0\d\.\d\d", tab.find_one(".time", timeline).text)


def test_activity_chart_and_csv_match_hourly_counts(tab, scene):
    expected = Counter()
    for i, path in enumerate(scene.paths):  # each begins 4 s before an hour ends
        for event in scene.detector.detect(path):
            hour = 4 + i + (event.onset >= 4)
            expected[path.parent.name, event.label, f"2024-05-0{1 + i % 3}", hour] += 1
    tab.wait_until(lambda: len(tab.find_all(".cells canvas")) == 6)
    Select(tab.find_one("#activity select")).select_by_value("site 1")
    assert tab.map_elements("#activity figure bdi") == ["south"] * 3
    pixels = "e.getContext('2d').getImageData(0, 0, 3, 24).data"
    painted_count_script = f"{pixels}.filter((value, at) => at % 4 == 3 && value == 255).length"
    assert sum(tab.map_elements(".cells canvas", painted_count_script)) == sum(
        key[0] == "south" for key in expected
    )
    tab.find_one("#activity button").click()
    rows = [
        *csv.DictReader(tab.wait_for_download("activity.csv").read_text("utf-8-sig").splitlines())
    ]
    assert len(rows) == 6 * 2 * 3
    for row in rows:
        site, label = (row[name].removeprefix("'") for name in ("site", "label"))
        count = expected.pop((site, label, row["date"], int(row["hour"])), 0)
        seconds = 3600 * float(row["hours_recorded"])
        assert (int(row["detections"]), round(seconds, 3) in (4, 6)) == (count, True)
        assert float(row["per_hour"]) == pytest.approx(3600 * count / seconds)
    assert not expected


def test_activity_has_totals_and_keyboard_cells(tab, scene):
    label = sorted(NAMES.values())[0]
    onsets = [[e.onset for e in scene.detector.detect(p) if e.label == label] for p in scene.paths]
    early, late = ([sum((t >= 4) == side for t in row) for row in onsets] for side in (False, True))
    figure = tab.wait_until(lambda: tab.find_all("#activity figure"))[0]  # recordings 0, 2 and 4
    output, total = tab.find_one("output", figure), sum(map(len, onsets[::2]))
    assert output.text == f"In all: {total} in 30 s recorded, or {120 * total:,} an hour"
    assert tab.find_one(".dates span", figure).text == "1 May 2024"
    tab.find_one("#activity button").send_keys(Keys.TAB)
    assert output.text.startswith(f"1 May 2024, 4:00: {early[0]} in 4 s recorded")
    tab.press_keys(Keys.DOWN)
    assert output.text.startswith(f"1 May 2024, 5:00: {late[0]} in 6 s recorded")
    tab.press_keys(Keys.RIGHT, Keys.RIGHT, Keys.RIGHT)
    assert output.text == "3 May 2024, 5:00: not recorded"
    tab.press_keys(Keys.DOWN, Keys.TAB, Keys.ENTER)
    rows = tab.wait_until(
        lambda: tab.map_elements("details tbody tr", "[...e.cells].map(c => c.textContent)")
    )
    expected = [
        [f"{hour + i}:00", str(counts[i]), duration]
        for i in (0, 2, 4)
        for hour, counts, duration in ((4, early, "4 s"), (5, late, "6 s"))
    ]
    expected += [[f"{1 + i % 3} May 2024", str(len(onsets[i])), "10 s"] for i in (0, 4, 2)]
    assert [row[:3] for row in rows] == expected


def test_rates_state_their_durations(tab, scene, tmp_path):
    tags = [[NAMES["horn"]], [NAMES["horn"]], [], []]
    write_report(scene.detector, scene.paths[:4], tmp_path / "r.html", reference=tags, n_clips=1)
    tab.driver.get((tmp_path / "r.html").as_uri())
    assert "by all 40.0 s recorded" in tab.find_one("#classes dl").text
    assert tab.map_elements("#classes tbody td:last-child") == ["20.0 s", "40.0 s", "40.0 s"]
    assert "over 20.0 s to 40.0 s checked" in tab.find_one(".tiles").text


def test_phone_viewport_keeps_names_and_headings_visible(tab, report):
    with tab.use_phone_viewport():
        assert tab.run_script("return document.documentElement.scrollWidth") <= 390
        tab.run_script("document.querySelector('#classes .scroll').scrollLeft = 1000")
        assert min(tab.map_elements("#classes .chip", "e.getBoundingClientRect().left")) > 0
        assert not any(tab.map_elements(".clip h4, .location", "e.scrollWidth > e.clientWidth"))
        tab.find_one("nav [href='#detections']").click()
        menu, heading = tab.map_elements(
            "nav, #detections h2", "e.getBoundingClientRect().toJSON()"
        )
        assert 0 <= heading["top"] - menu["bottom"] < 60
