import csv
import re
import threading

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

import aedfast
from aedfast.review import server
from aedfast.review.session import open_sample_review
from tests.review.conftest import LABEL
from tests.review.serving import serve_review, serve_session

VISIBLE_CLIPS = ".clips:not([hidden]) .clip"


def get_visible_clips(tab):
    return tab.map_elements(VISIBLE_CLIPS, "JSON.parse(e.dataset.clip)")


def open_page(tab, site):
    tab.driver.get(site.address)
    tab.wait_until_idle()
    return get_visible_clips(tab)


def read_verdicts(table):
    return [row[3:] for row in csv.reader(table.read_text("utf-8").splitlines())][1:]


@pytest.fixture
def tab(browser, site):
    open_page(browser, site)
    yield browser
    assert browser.get_console_errors() == []


def test_keyboard_labels_a_batch_and_loads_the_next(tab, table):
    first = get_visible_clips(tab)
    tab.wait_until(lambda: min(tab.map_elements("img", "e.naturalWidth")) > 100)
    assert (tab.map_elements("#class-name"), tab.find_all("#odd")) == ([LABEL], [])
    assert tab.map_elements(f"{VISIBLE_CLIPS} bdi") == [clip["file"] for clip in first]
    tab.press_keys(Keys.SPACE)
    tab.wait_until(lambda: tab.find_one(".clip audio").get_property("currentTime"))
    tab.press_keys("r", "w", "u", "o", "<b id=odd>", Keys.ENTER)
    tab.wait_until(lambda: len(read_verdicts(table)) == 5)
    tab.press_keys("rrr", "w")
    tab.wait_until(lambda: {clip["batch"] for clip in get_visible_clips(tab)} == {8})
    expected = [[f"'{LABEL}", present] for present in "10?01110"]
    assert read_verdicts(table) == [*expected[:4], ["<b id=odd>", "1"], *expected[4:]]
    assert (tab.map_elements("#counts"), len(tab.find_all(".batches i"))) == (
        ["4 right, 3 wrong, 1 unsure"],
        8,
    )

    tab.press_keys("zzzzz")  # undoes into the previous batch, through the other class
    tab.wait_until_idle()
    assert read_verdicts(table) == expected[:3]
    assert tab.run_script("return JSON.parse(document.activeElement.dataset.clip)") == first[3]
    assert (tab.map_elements("#class option"), tab.find_all("#odd")) == ([LABEL], [])


def test_two_tabs_skipping_and_switching_class(tab, site, table):
    first = get_visible_clips(tab)
    with tab.open_second_tab(site.address):
        tab.wait_until_idle()
        tab.press_keys(Keys.RIGHT, "o", "owl", Keys.ENTER)
        tab.wait_until(lambda: len(read_verdicts(table)) == 2)
    tab.find_one("[data-verdict=right]").click()
    tab.press_keys("n")
    tab.wait_until_idle()
    assert [present for _, present in read_verdicts(table)] == ["0", "1", "1"]
    assert not {clip["file"] for clip in first} & {clip["file"] for clip in get_visible_clips(tab)}
    Select(tab.find_one("#class")).select_by_value("owl")
    tab.wait_until_idle()
    tab.driver.refresh()
    tab.wait_until_idle()
    assert tab.map_elements(f"{VISIBLE_CLIPS} .chip") == ["owl"] * 8
    with tab.use_phone_viewport():
        assert tab.run_script("return document.documentElement.scrollWidth") <= 390


def press_and_wait(tab, *keys):
    for key in keys:
        tab.press_keys(key)
        tab.wait_until_idle()


def get_displayed_verdicts(tab):
    return tab.map_elements(VISIBLE_CLIPS, "e.dataset.judged")


def test_undo_keeps_what_another_tab_wrote(browser, survey, table):
    def switch_to(handle):
        browser.driver.switch_to.window(handle)
        browser.wait_until_idle()
        browser.find_one(f"{VISIBLE_CLIPS} .location").click()

    # With the same example, both classes start with the same clip.
    with serve_review(survey.index, table, {"dog": survey.start, "rooster": survey.start}) as site:
        open_page(browser, site)
        dog_tab = browser.driver.current_window_handle
        with browser.open_second_tab(f"{site.address}#rooster"):
            rooster_tab = browser.driver.current_window_handle
            browser.wait_until_idle()
            press_and_wait(browser, "r")
            switch_to(dog_tab)
            press_and_wait(browser, f"orooster{Keys.ENTER}")
            assert read_verdicts(table) == [["rooster", "1"], ["dog", "0"]]
            press_and_wait(browser, "z")
            assert read_verdicts(table) == [["rooster", "1"]]
            press_and_wait(browser, f"orooster{Keys.ENTER}", Keys.LEFT, "u")
            assert read_verdicts(table) == [["rooster", "1"], ["dog", "?"]]

            press_and_wait(browser, Keys.LEFT, f"orooster{Keys.ENTER}")
            switch_to(rooster_tab)
            press_and_wait(browser, "r")  # confirms the same value, later
            switch_to(dog_tab)
            press_and_wait(browser, "z")
            assert "a later verdict has replaced it" in browser.find_one("#notice").text
            assert read_verdicts(table) == [["rooster", "1"], ["dog", "?"]]

            switch_to(rooster_tab)
            table.write_text(table.read_text("utf-8").replace("rooster,1", "rooster,0"), "utf-8")
            press_and_wait(browser, "z")
            assert (read_verdicts(table)[0], get_displayed_verdicts(browser)[0]) == (
                ["rooster", "0"],
                "wrong",
            )
        browser.driver.get("about:blank")  # or the first tab refreshes while the server stops


def test_key_during_loading_changes_no_verdict(tab, site, table, monkeypatch):
    is_requested, may_respond = threading.Event(), threading.Event()
    select_batch = site.review.select_batch

    def select_slowly(*arguments):
        is_requested.set()
        may_respond.wait()
        return select_batch(*arguments)

    monkeypatch.setattr(site.review, "select_batch", select_slowly)
    tab.press_keys("r" * 8)
    tab.wait_until(is_requested.is_set)
    tab.press_keys("wn", Keys.DELETE)
    may_respond.set()
    tab.wait_until_idle()
    assert [present for _, present in read_verdicts(table)] == ["1"] * 8
    assert get_displayed_verdicts(tab) == [""] * 8
    assert "was ignored" in tab.find_one("#notice").text
    assert get_visible_clips(tab) == site.post("batch", label=LABEL, passed=[])["clips"]


def test_undo_returns_to_the_class_of_its_clip(tab, site):
    press_and_wait(tab, f"oowl{Keys.ENTER}")
    Select(tab.find_one("#class")).select_by_value("owl")
    tab.wait_until_idle()
    press_and_wait(tab, "z")
    assert {*tab.map_elements(f"{VISIBLE_CLIPS} .chip, #class-name, #class option")} == {LABEL}
    tab.driver.get(f"{site.address}#owl")
    tab.driver.refresh()
    tab.wait_until_idle()
    assert tab.map_elements(f"{VISIBLE_CLIPS} .chip, #class-name") == [LABEL] * 9


def test_keys_work_during_and_after_saving_which_shows_progress(tab, table, monkeypatch):
    may_finish = threading.Event()

    def write_slowly(*_, progress, **__):
        progress("Learning", 1, 4)
        may_finish.wait()
        return ["Wrote it."]

    monkeypatch.setattr(server, "write_reviewed_model", write_slowly)
    tab.find_one("#save-model").click()
    tab.wait_until(lambda: tab.find_one("#saving").get_property("value") == 0.25)
    assert tab.find_one("#status").text == "Learning…"
    press_and_wait(tab, "r")
    may_finish.set()
    tab.wait_until(lambda: tab.find_all(".written"))
    press_and_wait(tab, "w")
    tab.find_one("h1").click()
    press_and_wait(tab, "u")
    assert [present for _, present in read_verdicts(table)] == ["1", "0", "?"]
    assert not tab.find_one("#saving").is_displayed()


def test_listener_gets_the_band_context_and_example(tab):
    def read_axis():
        ticks = tab.map_elements(".current .picture small")
        return sorted(float(re.fullmatch(r"([\d.]+) kHz", tick)[1]) for tick in ticks)

    def get_duration():
        return tab.map_elements(".current .viewer", "e.dataset.stop - e.dataset.start")[0]

    zoomed = read_axis()
    assert 1 < zoomed[0] < zoomed[-1] < 6  # the chirp sweeps from about 2 to 3 kHz
    press_and_wait(tab, "f")
    assert read_axis()[0] <= 1
    assert get_duration() == pytest.approx(5)
    press_and_wait(tab, "c")
    assert get_duration() == pytest.approx(6)  # the whole recording
    tab.wait_until(lambda: tab.find_one(".current audio").get_property("duration"))
    assert tab.find_one(".current audio").get_property("duration") == pytest.approx(6, abs=0.2)
    tab.find_one("#example .play").click()
    tab.wait_until(lambda: tab.find_one("#example audio").get_property("currentTime"))
    tab.wait_until(lambda: tab.find_one("#example img").get_property("naturalWidth"))


def test_earlier_verdicts_are_corrected_without_a_keyboard(tab, site, table):
    def tap(selector):
        tab.find_one(selector).click()
        tab.wait_until_idle()

    for present in "10":
        for clip in site.post("batch", label=LABEL, passed=[])["clips"][:5]:
            site.post_verdict(clip, present)
    with tab.use_phone_viewport():
        tap("#earlier")
        assert get_displayed_verdicts(tab) == ["wrong"] * 5 + ["right"] * 3
        assert tab.run_script("return document.documentElement.scrollWidth") <= 390
        tap(f"{VISIBLE_CLIPS} .clear")
        tap(".clips:not([hidden]) .older")
        assert get_displayed_verdicts(tab) == ["right"] * 2
        tap(f"{VISIBLE_CLIPS}:last-child [data-verdict=unsure]")
        assert "".join(present for _, present in read_verdicts(table)) == "?11110000"
        tap("#earlier")
        assert get_displayed_verdicts(tab) == [""] * 8


def test_sample_hides_scores_and_its_interval_narrows(browser, survey, sample):
    def read_interval():
        return [
            float(text) for text in re.findall(r"([\d.]+)%", browser.find_one("#estimate").text)
        ]

    original = sample.read_text("utf-8")
    with serve_session(open_sample_review(sample)) as site:
        open_page(browser, site)
        assert browser.find_all("[title=Score]") == []
        assert "score" not in browser.find_one("#batches").get_property("innerHTML").lower()
        press_and_wait(browser, "r", f"oowl{Keys.ENTER}", "z", "z")
        assert sample.read_text("utf-8") == original
        widths = []
        while clips := get_visible_clips(browser):
            keys = ["wr"[survey.get_true_label(clip) == "chirp"] for clip in clips]
            press_and_wait(browser, "".join(keys))
            value, _, low, high = read_interval()
            widths.append(high - low)
    expected = aedfast.estimate_prevalence(sample, classes=["chirp"])["classes"]["chirp"]
    assert (len(widths), expected["verdicts"]) == (3, 20)
    assert widths[-1] < widths[0]
    assert [value, low, high] == pytest.approx([100 * x for x in expected["prevalence"]], abs=0.06)
    assert low <= 25 <= high  # a quarter of the recordings hold a chirp


def test_unsaved_verdict_is_not_displayed(browser, survey, table):
    with serve_review(survey.index, table, {LABEL: survey.start}) as site:
        open_page(browser, site)
        table.write_text("not,a,table\n")
        browser.press_keys("r")
        browser.wait_until_idle()
    assert "was not saved" in browser.find_one("#notice.error").text
    assert browser.find_all("[aria-pressed=true]") == []
    browser.get_console_errors()  # clears the logged HTTP error
