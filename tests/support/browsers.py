"""Uses the built-in server's page as a person does. It runs in .venv-clients.

Its arguments are a function's name, the server's URL and its key. It prints that function's result as JSON.
"""

import contextlib
import json
import shutil
import sys

from other_clients import QUERY, TEXTS

HOSTILE = '<img src=x onerror="document.title=1"> & </pre><script>document.title=2</script>'
LIKE_JSON = """{"it's": $HOME}"""
ARABIC = "iPhone بطاقتي لم تصل بعد وأريد أن أعرف أين هي"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextlib.contextmanager
def chromium(key):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(http_credentials={"username": "", "password": key})
        page.set_default_timeout(90_000)
        yield page


def choose(page, model):
    page.select_option("#model", model)
    page.wait_for_selector("#text")


def send(page, **fields):
    for name, text in fields.items():
        page.fill(f"#{name}", text)
    page.click("#send")
    page.wait_for_selector("#outcome.good, #outcome.bad")


def tasks(url, key):
    """It leaves a picture of each answer, at two widths, in the current folder."""
    requests, complaints, seen = [], [], {"too wide": [], "directions": []}
    with chromium(key) as page:

        def look(name):
            for width in (390, 1280):
                page.set_viewport_size({"width": width, "height": 800})
                page.screenshot(path=f"{name}-{width}.png", full_page=True)
                if page.evaluate("document.documentElement.scrollWidth") > width:
                    seen["too wide"].append(name)

        def bars():
            return page.locator(".bars > :not(meter)").all_text_contents()

        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("console", lambda line: "Content Security" in line.text and complaints.append(line.text))
        page.goto(url)
        choose(page, "generator")
        send(page, text=QUERY)
        seen["chat"] = page.locator(".turn").all_text_contents()
        look("chat")
        choose(page, "reranker")
        send(page, text=QUERY, documents="\n".join(TEXTS) + "\n\n")
        seen["ranks"] = bars()
        look("ranks")
        choose(page, "embedder")
        send(page, text=QUERY * 100)
        seen["embedding"] = page.inner_text("#answer")
        choose(page, "tagger")
        send(page, text=HOSTILE)
        seen["entities"] = page.locator("mark small").count()
        look("entities")

        choose(page, "classifier")
        send(page, text=LIKE_JSON)
        seen["labels"], seen["curl"] = bars(), page.text_content("#curl")
        page.check("#explain")
        for text in (f"😀 {HOSTILE}", ARABIC):
            send(page, text=text)
            seen.setdefault("explained", page.text_content("#words"))
            seen["directions"].append(page.get_attribute("#words", "dir"))
        look("labels")
        page.select_option("#task", "json")
        send(page, json=json.dumps({HOSTILE[:40]: 1}))
        seen["refusal"] = page.inner_text("#outcome")

        held = []
        page.route("**/predictions/classifier", lambda route: held.append(route))
        page.fill("#json", '{"inputs": "a"}')
        page.click("#send")
        choose(page, "embedder")
        held[0].fulfill(json=[{"label": "late", "score": 1}])
        page.wait_for_timeout(500)
        seen["after a late reply"] = page.inner_text("#outcome") + page.text_content("#reply")
        return seen | {
            "cards": page.locator("section").all_inner_texts(),
            "injected": page.locator("img").count() + (page.title() != "safeserve"),
            "elsewhere": [each for each in requests if not each.startswith(url)],
            "complaints": complaints,
        }


def troubles(url, key):
    """The page's own requests are held, failed or altered on their way, as each trouble would do it."""
    seen = {}
    with chromium(key) as page:
        listing = page.request.get(f"{url}/v1/models", headers={"Authorization": key}).json()
        failed = {"precision": "int16", "outcome": "failed", "cause": "it is too far off"}
        listing["data"][0]["status"] |= {"ladder": ["eager"], "precisions": [failed]}
        page.goto(url)
        for state, respond, sign in (
            ("frozen", lambda route: None, "text=Not answering"),
            ("stopped", lambda route: route.abort(), "text=Not reachable"),
            ("key", lambda route: route.fulfill(status=401), "text=Reload the page"),
            ("empty", lambda route: route.fulfill(json=listing | {"data": []}), "text=has no models"),
            ("reasons", lambda route: route.fulfill(json=listing), "text=compile is off"),
        ):
            page.route("**/v1/models", respond)
            page.wait_for_selector(sign)
            seen[state] = {"text": page.inner_text("body"), "stale": page.locator(".stale").count() > 0}
    return seen


def firefox(url, key):
    """Through WebDriver BiDi, which answers the browser's own prompt for a password."""
    import browser_bidi

    with browser_bidi.firefox(key) as tab:
        tab.visit(url)
        tab.wait_for("document.getElementById('text')")
        tab.evaluate("document.getElementById('text').value = 'my card'; document.getElementById('send').click()")
        outcome = tab.wait_for("document.querySelector('#outcome.good, #outcome.bad')?.textContent")
        return {"prompts": tab.prompts, "outcome": outcome.split()[0]}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
