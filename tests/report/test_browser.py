"""A real run's reports, with hostile text in a cell, a prompt, a check's name and a file name, seen in Chromium."""

import csv
import json
import os
import shutil
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from selenium import webdriver
from selenium.webdriver.common.by import By

import seatrial

FILE = "<img src=x onerror=document.title='ran'>[a](b).csv"
CELL = "=1+1<script>document.title='ran'</script>"
PROMPT = "@SUM(1)</td></svg><iframe src=x>]]><a href=x>"
NAME = "</h2><style>*{display:none}</style> **bold** | ![x](y)"
ACTIVE = "script, iframe, img[onerror], a[href=x], a[href=b], img[src=y], body > style, section > style"


@pytest.fixture(scope="module")
def reports(tmp_path_factory, start_endpoint):
    folder = tmp_path_factory.mktemp("hostile")
    with (folder / FILE).open("w", newline="") as stream:
        csv.writer(stream).writerows([["id", "accuracy"], [CELL, 0], *([f"item {n}", 1] for n in range(9))])
    asked = [{"question": f"{PROMPT} {n}", "answer": "no" if n % 2 else "yes"} for n in range(24)]
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, asked)))
    (folder / "suite.toml").write_text(f"""
        name = {json.dumps(NAME)}

        [[check]]
        id = "prompts"
        command = "knowing measure"
        model = "parrot"
        base_url = "{start_endpoint(lambda request: "yes")}"
        questions = "questions.jsonl"

        [[check]]
        id = "cells"
        name = {json.dumps(NAME)}
        command = "metrics"
        file = {json.dumps(FILE)}
        require = {{ accuracy = "> 0.95" }}
    """)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OPENAI_API_KEY", raising=False)
        patch.setenv("XDG_CACHE_HOME", str(folder / "user-cache"))
        outcome = seatrial.check(folder / "suite.toml", out=folder / "out", cache=False, show_data=True)
    assert [(check.status, check.error) for check in outcome.checks] == [("measured", None), ("failed", None)]
    return folder / "out"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("the browser test needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    flags = ["headless", "disable-gpu", "disable-dev-shm-usage", "no-first-run", "disable-background-networking"]
    flags += ["disable-component-update", "disable-sync", "host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["window-size=1100,700", "force-prefers-reduced-motion", f"user-data-dir={tmp_path_factory.mktemp('b')}"]
    for flag in flags + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium


def is_in_view(browser, element):
    return browser.execute_script(
        "const top = arguments[0].getBoundingClientRect().top; return top >= 0 && top < innerHeight", element
    )


def test_the_overview_leads_to_each_check_and_back(browser, reports):
    browser.get((reports / "report.html").as_uri())
    verdict = browser.find_element(By.TAG_NAME, "h1")
    links = browser.find_elements(By.CSS_SELECTOR, "nav a")
    assert verdict.text == "Failed"
    assert [link.get_dom_attribute("href") for link in links] == ["#check-cells", "#check-prompts"]
    section = browser.find_element(By.ID, "check-prompts")
    heading = section.find_element(By.TAG_NAME, "h2")
    assert not is_in_view(browser, heading)
    links[1].click()
    assert is_in_view(browser, heading)
    assert section.find_element(By.CSS_SELECTOR, "figure svg").size["height"] > 100
    table = section.find_element(By.TAG_NAME, "table")
    assert not table.is_displayed()
    table.find_element(By.XPATH, "ancestor::details/summary").click()
    assert table.is_displayed()
    section.find_element(By.LINK_TEXT, "Back to the verdict").click()
    assert is_in_view(browser, verdict)


def test_the_page_fits_a_phone(browser, reports):
    browser.get((reports / "report.html").as_uri())
    screen = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    width = browser.execute_script("return document.documentElement.scrollWidth")
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert width <= 390


@pytest.mark.parametrize("report", ["report.html", "summary.md"])
def test_hostile_text_is_shown_and_not_run(browser, reports, tmp_path, report):
    page, texts = reports / report, [NAME, FILE, CELL, PROMPT]
    if report == "summary.md":
        rendered = MarkdownIt("commonmark").enable("table").render(page.read_text(encoding="utf-8"))
        page, texts = tmp_path / "summary.html", [NAME, FILE]
        page.write_text(f'<meta charset="utf-8">{rendered}', encoding="utf-8")
    browser.get(page.as_uri())
    browser.execute_script("document.querySelectorAll('details').forEach(each => each.open = true)")
    visible = browser.find_element(By.TAG_NAME, "body").text
    assert [text for text in texts if text not in visible] == []
    assert browser.find_elements(By.CSS_SELECTOR, ACTIVE) == []
    assert browser.title != "ran"
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def test_hostile_text_is_text_in_junit_and_csv(reports):
    root = ElementTree.parse(reports / "junit.xml").getroot()
    assert {each.tag for each in root.iter()} == {"testsuites", "testsuite", "testcase", "failure", "system-out"}
    case = root.findall("testsuite/testcase")[1]
    assert (case.get("name"), FILE in case.findtext("system-out")) == (NAME, True)
    tables = [csv.reader(path.read_text(encoding="utf-8-sig").splitlines()) for path in reports.rglob("*.csv")]
    cells = [cell for table in tables for row in table for cell in row]
    assert f"'{CELL}" in cells
    assert any(cell.startswith(f"'{PROMPT}") for cell in cells)
    assert not any(cell.startswith(("=", "@")) for cell in cells)
