"""The page at /, in headless Chromium."""

import base64
import contextlib
import json
import math
import os
import re
import shutil
import subprocess

import httpx2
import pytest
from playwright.sync_api import Error, expect, sync_playwright
from support import routing, serving
from support.app_fixture import THOUGHT, call, metric, serve_scripted, wait_for
from support.clips import clip
from support.pictures import file, picture, save_vlm, url

from tokenmill.multimodal.audio import decode_audio

expect.set_options(timeout=60_000)

KEY = {"x-api-key": "k"}
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}
HOSTILE = """\
<script>window.ran = 1</script> <img src=/leak onerror="window.ran = 1">

[one](javascript:window.ran=1) [two](JaVaScRiPt:x) [three](data:text/html,x) [four](/leak)
![cat](ORIGIN/leak?secret) [good](ORIGIN/"onclick="x)

```<b>
</code><script>window.ran = 1</script>
```"""


@pytest.fixture(scope="module")
def browser():
    names = os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome"
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        give_up = pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip
        give_up("the page's tests need Chromium: put it on PATH, or its path in CHROMIUM")
    flags = "--disable-gpu", "--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture(scope="module")
def tab(browser):
    """One for all tests, since a new window costs more than most of them."""
    clipboard = ["clipboard-read", "clipboard-write"]
    return browser.new_context(permissions=clipboard, reduced_motion="reduce").new_page()


@contextlib.contextmanager
def visit(page, origin):
    """It also checks that no script fails, and that the page asks for nothing but its own."""
    faults, requests = [], []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda line: "Security Policy" in line.text and faults.append(line.text),
        "request": lambda request: requests.append(request),
    }
    page.bodies = lambda: [one.post_data_json for one in requests if one.method == "POST"]
    with contextlib.ExitStack() as stack:
        for event, listener in listeners.items():
            page.on(event, listener)
            stack.callback(page.remove_listener, event, listener)
        stack.callback(page.unroute_all)
        stack.callback(leave, page, origin)
        page.goto(origin)
        yield page
    assert not faults
    own = re.escape(origin) + r"/(|page/[\w.]+|metrics|v1/models|v1/chat/completions|v1/audio/\w+)"
    assert [one.url for one in requests if not re.fullmatch(own, one.url)] == []


def leave(page, origin):
    """Leaves nothing in the browser for the next test."""
    page.evaluate("Storage.prototype.setItem = () => {}; sessionStorage.clear()")
    page.goto("about:blank")
    stores = {"origin": origin, "storageTypes": "local_storage,indexeddb"}
    page.context.new_cdp_session(page).send("Storage.clearDataForOrigin", stores)


def origin(scripted_app):
    return "http://{}:{}".format(*scripted_app.address)


@pytest.fixture
def page(tab, scripted_app):
    with visit(tab, origin(scripted_app)) as page:
        expect(page.get_by_label("Model")).to_have_value("m")
        yield page


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def send(page, text="Hi"):
    page.locator("#message").fill(text)
    page.keyboard.press("Enter")


def ask(page, text="Hi"):
    """Gives the reply once it has ended."""
    reply = page.locator(".reply").nth(page.locator(".reply").count())
    send(page, text)
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def copied(page, reply):
    button(reply, "Copy as curl").click()
    expect(button(reply, "Copied")).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")


def attach(page, image):
    chosen = {"name": "a.png", "mimeType": "image/png", "buffer": file(image)}
    page.locator("#files").set_input_files(chosen)
    expect(button(page, "Remove image")).to_be_visible()


def tile(page, name):
    return page.get_by_role("region", name=name)


def history(page):
    return [one["content"] for one in page.bodies()[-1]["messages"]]


def reload(page):
    page.reload()
    expect(page.get_by_label("Model")).to_have_value("m")


def saved_turns(page):
    script = """async () => {
        const { loadTurns } = await import("./page/database.js");
        return (await loadTurns(location.hash.slice(1))).length;
    }"""
    return page.evaluate(script)


@pytest.fixture
def stream(page):
    """Replies come from the test, a chunk for each call, and never end."""
    page.evaluate("""() => {
        const real = fetch;
        window.fetch = async (url, options) => {
            if (options.method !== "POST") return real(url, options);
            const start = (body) => {
                window.feed = (text) => body.enqueue(new TextEncoder().encode(text));
                options.signal.onabort = () => body.error();
            };
            return new Response(new ReadableStream({ start }));
        };
    }""")

    def feed(content):
        chunk = json.dumps({"choices": [{"delta": {"content": content}}]})
        page.evaluate("(text) => feed(text)", f": keep-alive\n\ndata: {chunk}\n\n")

    return feed


def test_a_chat(scripted_app, page):
    scripted_app.model.script = THOUGHT + "A **bold** café"
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Seed").fill("0")
    reply = ask(page)
    expect(reply.locator("strong")).to_have_text("bold")
    expect(reply.get_by_text("Hm.")).to_be_hidden()
    reply.get_by_text("Reasoning").press("Enter")
    expect(reply.get_by_text("Hm.")).to_be_visible()

    page.get_by_label("Max tokens").fill("2")
    expect(ask(page, "More").locator("footer")).to_contain_text(re.compile("^2 tokens.*limit"))
    assert page.bodies()[-1] == {
        "model": "m",
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "A **bold** café", "reasoning": "Hm."},
            {"role": "user", "content": "More"},
        ],
        "max_tokens": 2,
        "seed": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    button(page, "New chat").click()
    ask(page, "Anew")
    assert [one["content"] for one in page.bodies()[-1]["messages"]] == ["Be brief.", "Anew"]


@pytest.mark.parametrize("how", ["button", pytest.param("key", marks=pytest.mark.slow)])
def test_stop_keeps_the_text_and_frees_the_engine(scripted_app, page, how):
    def script(said):
        if "fox" in said:
            scripted_app.model.go.clear()
        return " fox" if said else "Red"

    def aborts():
        return metric(origin(scripted_app), "vllm:request_success_total", finished_reason="abort")

    scripted_app.model.script, before = script, aborts()
    send(page)
    expect(page.locator(".reply[aria-busy=true]")).to_contain_text("Red fox")
    expect(tile(page, "Queue")).to_contain_text("1 running")
    button(page, "Stop").click() if how == "button" else page.keyboard.press("Escape")
    expect(page.locator("footer")).to_contain_text("stopped")
    wait_for(lambda: aborts() == before + 1)
    scripted_app.model.script = "Fine."
    scripted_app.model.go.set()
    expect(ask(page, "Again")).to_contain_text("Fine.")
    assert page.bodies()[-1]["messages"][1]["content"].startswith("Red fox")


def test_an_error_is_shown_and_the_message_comes_back(scripted_app, page):
    def refused(cause):
        send(page, "Precious")
        expect(page.get_by_role("alert")).to_contain_text(cause)
        expect(page.locator("#message")).to_have_value("Precious")
        expect(page.locator("#log > *, #chat-list a")).to_have_count(0)

    page.get_by_label("Temperature").fill("-1")
    refused("temperature")
    page.get_by_label("Temperature").clear()
    page.get_by_text("JSON schema").click()
    page.get_by_label("JSON schema").fill("{")
    refused("JSON schema:")
    page.get_by_label("JSON schema").clear()
    attach(page, picture())
    expect(page.get_by_text("This model cannot read images")).to_be_visible()
    refused("image")
    assert page.bodies()[-1]["messages"][0]["content"][0]["image_url"] == {"url": url(picture())}
    button(page, "Remove image").click()
    expect(page.get_by_text("This model cannot read images")).to_be_hidden()
    page.route(re.compile("completions|metrics"), lambda route: route.abort())
    refused("cannot be reached")
    page.unroute_all()
    expect(page.get_by_role("alert")).to_have_count(0)  # The server is back.

    scripted_app.model.script = lambda said: 1 / 0 if said else "Half"
    expect(ask(page).get_by_role("alert")).to_be_visible()
    expect(page.locator(".reply")).to_contain_text("Half")

    cut = 'data: {"choices": [{"delta": {"content": "Cut"}}]}\n\n'
    page.route("**/completions", lambda route: route.fulfill(body=cut), times=1)
    expect(ask(page).get_by_role("alert")).to_contain_text("closed before the reply ended")


def test_the_key_is_asked_for_and_stays_out_of_curl(tab, scripted_folder, tmp_path):
    with (
        serve_scripted(scripted_folder, api_keys=["s3cret"], state_dir=tmp_path) as scripted_app,
        visit(tab, origin(scripted_app)) as page,
    ):
        scripted_app.model.script, prompt = "Welcome.", page.get_by_role("dialog")
        expect(prompt).to_contain_text("needs a key")
        page.keyboard.press("Escape")
        expect(page.locator("#state")).to_have_text("needs a key")
        button(page, "Enter the API key").click()
        expect(prompt).to_be_visible()
        page.keyboard.press("Escape")
        nasty = 'it\'s $(touch x) `touch x` \\ "$HOME" !! \x9b\nBODY\ntouch x'
        send(page, nasty)
        for key in "wrong", "s3cret":
            expect(page.get_by_label("API key")).to_be_focused()
            page.keyboard.insert_text(key)
            page.keyboard.press("Enter")
            if key == "wrong":
                expect(prompt.get_by_role("alert")).to_contain_text("refused")
        expect(page.locator(".reply")).to_contain_text("Welcome.")

        command, scripted_app.model.prompt = copied(page, page.locator(".reply")), ""
        assert "s3cret" not in command and command.isascii()
        (folder := tmp_path / "shell").mkdir()
        variables = {"PATH": os.environ["PATH"], "TOKENMILL_API_KEY": "s3cret"}
        output = subprocess.check_output(["sh", "-c", command], cwd=folder, env=variables)
        assert b"Welcome" in output and nasty in scripted_app.model.prompt
        assert not list(folder.iterdir())

        reload(page)
        expect(button(page, "Enter the API key")).to_be_hidden()


def test_a_reply_is_never_markup(scripted_app, page):
    scripted_app.model.script = HOSTILE.replace("ORIGIN", origin(scripted_app))
    reply = ask(page, "<script>window.ran = 1</script>")
    expect(reply).to_contain_text(HOSTILE.partition("\n")[0])
    expect(reply.locator("pre")).to_have_text("</code><script>window.ran = 1</script>")
    expect(page.locator("#log").locator("script, img, b, [onerror], [onclick]")).to_have_count(0)
    expect(reply.locator("a")).to_have_text(["Image: cat", "good"])
    assert page.evaluate("window.ran") is None
    # The browser would refuse markup even if the page tried.
    policy = scripted_app.http.get("/").headers["content-security-policy"].split("; ")
    assert {"default-src 'none'", "script-src 'self'", "trusted-types 'none'"} <= set(policy)


@pytest.mark.slow
def test_a_tool_loop_a_schema_and_tokens(scripted_app, page):
    page.get_by_text("Tools", exact=True).click()
    button(page, "Use an example").click()
    scripted_app.model.script = call("get_weather", city="Oslo")
    card = ask(page).locator("figure")
    expect(card).to_contain_text("get_weather")
    assert json.loads(card.locator("pre").inner_text()) == {"city": "Oslo"}
    scripted_app.model.script = "Take a coat."
    page.get_by_label("Result of get_weather").fill("Rain")
    page.keyboard.press("Enter")
    expect(page.locator(".reply[aria-busy=false]").nth(1)).to_contain_text("Take a coat.")
    expect(button(page, "Send results")).to_have_count(0)
    _, asked, result = page.bodies()[-1]["messages"]
    assert result == {
        "role": "tool",
        "tool_call_id": asked["tool_calls"][0]["id"],
        "content": "Rain",
    }

    page.get_by_label("Tools").clear()
    page.get_by_text("JSON schema").click()
    page.get_by_label("JSON schema").fill('{"const": {"*a*": "é☕"}}')
    page.get_by_label("Colour tokens").check()
    reply = ask(page)
    tokens = reply.get_by_role("group", name="Tokens")
    assert json.loads(tokens.inner_text().removesuffix("<|im_end|>")) == {"*a*": "é☕"}
    tokens.press("ArrowRight")
    expect(reply.get_by_role("status")).to_have_text(re.compile(r'^"\{.*" [\d.]+%$'))
    button(reply, "Tokens").click()
    assert json.loads(reply.locator("pre").inner_text()) == {"*a*": "é☕"}


MARKDOWN = {
    "a *b* **c** ***d*** ~~e~~ `*f*`": "<p>a <em>b</em> <strong>c</strong> "
    "<strong><em>d</em></strong> <del>e</del> <code>*f*</code></p>",
    "**a *b* c** _d_ ``e`f``": "<p><strong>a <em>b</em> c</strong> <em>d</em> <code>e`f</code></p>",
    r"2 * 3 * 4, snake_case_name, \*a\*, **open": "<p>2 * 3 * 4, snake_case_name, *a*, **open</p>",
    "# A\nb\n\n---\n> c\n> > d": "<h3>A</h3><p>b</p><hr>"
    "<blockquote><p>c</p><blockquote><p>d</p></blockquote></blockquote>",
    "3. a\n   - b\n\n4. c\n- d": "<ol><li><p>a</p><ul><li><p>b</p></li></ul></li>"
    "<li><p>c</p></li></ol><ul><li><p>d</p></li></ul>",
    "```py\n# a\n\n *b*": "<figure><figcaption>py<button>Copy</button></figcaption>"
    "<pre><code># a\n\n *b*</code></pre></figure>",
    "| a | b |\n|---|--:|\n| c \\| d | e |": "<div><table><thead><tr><th>a</th><th>b</th></tr>"
    "</thead><tbody><tr><td>c | d</td><td>e</td></tr></tbody></table></div>",
    "(http://localhost/a_b_c). [*d*](http://localhost/e_(f))": "<p>"
    "(<a>http://localhost/a_b_c</a>). <a><em>d</em></a></p>",
    "(*a*), **1) b:** **`c`**/**d**. 是**重**点 __e f__": "<p>(<em>a</em>), <strong>1) b:</strong> "
    "<strong><code>c</code></strong>/<strong>d</strong>. 是<strong>重</strong>点 "
    "<strong>e f</strong></p>",
    "f(a, *b) is *c*, **2 * d**": "<p>f(a, *b) is <em>c</em>, <strong>2 * d</strong></p>",
    "a\n\n    *b*\n\n\t# c\nd": "<p>a</p><figure><figcaption><button>Copy</button></figcaption>"
    "<pre><code>*b*\n\n# c</code></pre></figure><p>d</p>",
}
AS_WRITTEN = [
    *("2*(3+4)*5", "(a+b)*c*(d)", "a[i]*b[j]*c", "2**3 + 4**2", "x**y**z", "é*b*c", "(*p)*(*q)"),
    *("COUNT(*) and COUNT(*)", "f(*args, **kwargs)", "f(a, **b) or g(**c)", "char **a, **b"),
    *("__name__", "__init__.py and __main__.py", "_(a) or _(b)", "for _, a in b: _ = a"),
    *("*.py,*.js", "src/**/a/**/*.c", "/*a*/", "a.*b.*", '"*" or "*"', "handlers[name](event)"),
    *(r"C:\a\*.txt", r"\\host\a", r"\d+\.\d", r"\(x\)", "def f():\n    return *a* + `b`"),
]


def test_markdown(page):
    def render(texts):
        script = """async (texts) => {
            const { markdown } = await import("./page/markdown.js");
            return texts.map((text) => markdown(text).map((node) => node.outerHTML).join(""));
        }"""
        return [re.sub(r"<(\w+) [^>]*>", r"<\1>", html) for html in page.evaluate(script, texts)]

    assert render(list(MARKDOWN)) == list(MARKDOWN.values())
    assert render(AS_WRITTEN) == [f"<p>{text}</p>" for text in AS_WRITTEN]
    assert render([">>> a"]) == ["<p>&gt;&gt;&gt; a</p>"]
    # Every prefix renders, as does a model that repeats one mark.
    assert all(render([text[:end] for text in MARKDOWN for end in range(1, len(text))]))
    assert all(render([mark * 5000 + "a" for mark in ("> ", "- ", "*a ", "[", "`", "**_", "|-\n")]))


def test_a_reload_keeps_chats_settings_and_drafts(scripted_app, page):
    scripted_app.model.script = THOUGHT + "One."
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Colour tokens").check()
    ask(page, "First")
    button(page, "New chat").click()
    page.get_by_label("Colour tokens").uncheck()
    page.get_by_label("Seed").fill("7")
    page.get_by_text("Tools", exact=True).click()
    page.get_by_label("Tools").fill("[")
    expect(button(page, "Use an example")).to_be_hidden()
    page.get_by_label("Tools").clear()
    page.locator("#message").press_sequentially("Draft")
    attach(page, picture())
    button(page, "Why is the sky blue?").click()
    expect(page.locator("footer")).to_be_visible()
    shown, command = page.locator("#log").inner_text(), copied(page, page.locator(".reply"))
    assert saved_turns(page) == 2

    reload(page)
    expect(page.locator("#log")).to_have_text(shown, use_inner_text=True)
    assert copied(page, page.locator(".reply")) == command
    expect(page.locator("#message")).to_have_value("Draft")
    expect(page.locator("#attachments img")).to_have_attribute("src", url(picture()))
    button(page, "Remove image").click()
    expect(page.locator("#chat-list a")).to_have_text(["Why is the sky blue?", "First"])
    page.get_by_role("link", name="First").click()
    expect(page.locator(".tokens")).to_contain_text("One.")
    ask(page, "More")
    assert history(page) == ["Be brief.", "First", "One.", "More"]
    assert page.bodies()[-1]["seed"] == 7

    address = page.url
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete First").click()
    expect(page.locator("#chat-list a")).to_have_text(["Why is the sky blue?"])
    expect(page.locator("#welcome")).to_be_visible()
    page.evaluate("(address) => history.replaceState(null, '', address)", address)
    assert saved_turns(page) == 0


def test_a_reload_in_a_reply_keeps_its_text_and_the_picture(scripted_app, page, stream):
    page.evaluate("window.setInterval = () => {}")  # Only leaving the page can save the text.
    attach(page, picture())
    send(page, "Look")
    stream("So far")
    expect(page.locator(".reply")).to_have_text("So far", use_inner_text=True)
    assert saved_turns(page) == 2
    reload(page)
    expect(page.locator(".reply")).to_contain_text(re.compile("So far.*unfinished"))
    expect(page.get_by_alt_text("Your image")).to_have_attribute("src", url(picture()))
    expect(page.locator("#attachments img")).to_have_count(0)
    scripted_app.model.script = "Fine."
    ask(page, "Go on")
    assert history(page)[1:] == ["So far", "Go on"]


def test_edit_and_retry_keep_every_version(scripted_app, page):
    turns = page.locator(".user, .reply > div > .prose")
    scripted_app.model.script = "A."
    ask(page, "One")
    ask(page, "Two")
    scripted_app.model.script = "B."
    button(page, "Retry").last.click()
    expect(page.locator("footer").last).to_contain_text("2/2")
    expect(turns).to_have_text(["One", "A.", "Two", "B."])
    assert page.bodies()[-1] == page.bodies()[-2]

    # An edit outlives a reload and a refusal.
    button(page, "Edit").first.click()
    page.get_by_label("Edited message").fill("Uno")
    reload(page)
    page.get_by_label("Temperature").fill("-1")
    page.get_by_label("Edited message").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("temperature")
    expect(turns).to_have_text(["A.", "Two", "B."])
    page.get_by_label("Temperature").clear()
    page.get_by_label("Edited message").press("Enter")
    expect(page.locator("footer")).to_have_count(1)
    expect(turns).to_have_text(["Uno", "B."])
    assert history(page) == ["Uno"]

    button(page, "Previous version").click()
    button(page, "Previous version").last.click()
    assert saved_turns(page) == 7
    reload(page)
    expect(turns).to_have_text(["One", "A.", "Two", "A."])


@pytest.mark.slow
def test_two_tabs_keep_each_other_s_work(scripted_app, page):
    scripted_app.model.script = "Yes."
    page.get_by_label("System prompt").fill("Mine")
    ask(page, "Shared")
    with page.context.new_page() as other:
        other.add_init_script("BroadcastChannel.prototype.addEventListener = () => {}")  # Asleep.
        other.goto(page.url)
        expect(other.locator("footer")).to_be_visible()
        expect(other.get_by_label("System prompt")).to_have_value("Mine")
        other.get_by_label("System prompt").fill("Theirs")
        ask(page, "Left")
        ask(other, "Right")
        expect(page.locator(".prompt").last).to_contain_text(re.compile("Left.1/2"))
        reload(page)
        expect(page.get_by_label("System prompt")).to_have_value("Mine")
        button(page, "Next version").click()
        expect(page.locator(".user")).to_have_text(["Shared", "Right"])

        # A chat that one tab deletes and the other goes on with comes back whole.
        page.once("dialog", lambda dialog: dialog.accept())
        button(page, "Delete Shared").click()
        expect(page.locator("#chat-list a")).to_have_count(0)
        ask(other, "Still here")
        page.get_by_role("link", name="Shared").click()
        expect(page.locator(".user")).to_have_text(["Shared", "Right", "Still here"])


@pytest.mark.slow
def test_with_storage_blocked_chats_last_until_a_reload(tab, scripted_app):
    scripted_app.model.script = "Yes."
    with tab.context.new_page() as page:
        page.add_init_script("""for (const name of ["localStorage", "sessionStorage", "indexedDB"])
            Object.defineProperty(window, name, { get() { throw new Error("Denied"); } });""")
        page.goto(origin(scripted_app))
        page.get_by_label("Seed").fill("1")
        ask(page, "First")
        expect(page.get_by_text("This chat is not saved")).to_be_visible()
        button(page, "New chat").click()
        page.get_by_role("link", name="First").click()
        expect(page.locator(".reply")).to_contain_text("Yes.")
        assert page.page_errors() == []


def test_a_full_store_is_reported_and_caught_up_with(scripted_app, page):
    scripted_app.model.script = "Yes."
    page.evaluate("""() => {
        window.put = IDBObjectStore.prototype.put;
        // An add of the same key aborts the transaction later, as a lack of room does.
        IDBObjectStore.prototype.put = function (record) { this.add(record); this.add(record); };
    }""")
    ask(page, "First")
    expect(page.get_by_text("This chat is not saved")).to_be_visible()
    page.evaluate("() => { IDBObjectStore.prototype.put = put; }")
    ask(page, "Second")
    expect(page.get_by_text("This chat is not saved")).to_be_hidden()
    reload(page)
    expect(page.locator(".user")).to_have_text(["First", "Second"])


def test_clicks_while_a_reply_streams(page, stream):
    page.locator("#message").fill("Hi")
    button(page, "Send").dblclick()
    stream("```py\na = 1")
    button(page, "Copy").hover()
    page.mouse.down()
    stream("\nb = 2" * 60)
    expect(page.locator("pre")).to_contain_text("b = 2")
    page.mouse.up()
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "a = 1" + "\nb = 2" * 60

    # The reply goes on while another chat is shown.
    button(page, "New chat").click()
    stream("\n```\nLater")
    page.go_back()
    expect(page.locator(".reply[aria-busy=true]")).to_contain_text("Later")


def test_an_empty_reply_is_explained_and_stays_out_of_the_history(scripted_app, page):
    scripted_app.model.script = ""
    expect(ask(page, "One")).to_contain_text("The model ended its reply before any answer.")
    scripted_app.model.script = THOUGHT
    page.get_by_label("Max tokens").fill("5")
    expect(ask(page, "Two")).to_contain_text("Raise Max tokens")
    assert history(page) == ["One", "Two"]


def test_a_token_s_rivals_are_beside_it(scripted_app, page):
    def check_beside():
        expect(page.locator(".rivals")).to_be_visible()
        token, rivals, view = (
            page.locator(name).bounding_box() for name in (".chosen", ".rivals", "#scroller")
        )
        for box in token, rivals:
            assert view["y"] <= box["y"] <= view["y"] + view["height"] - box["height"]
        assert abs(token["y"] - rivals["y"]) < max(token["height"], rivals["height"]) + 10

    scripted_app.model.script = "a\n" * 30
    page.get_by_label("Colour tokens").check()
    tokens = ask(page).get_by_role("group", name="Tokens")
    assert tokens.bounding_box()["height"] > page.viewport_size["height"]
    for key in "ArrowRight", "End", "Home":
        tokens.press(key)
        check_beside()
    tokens.locator("span").nth(8).hover()
    expect(tokens.locator("span").nth(8)).to_have_class("chosen")
    check_beside()


def test_text_is_pasted_before_a_picture_of_it(page):
    script = """async ([text, source]) => {
        const picture = new Blob([Uint8Array.from(source)], { type: "image/png" });
        const item = { "image/png": picture, ...(text && { "text/plain": text }) };
        await navigator.clipboard.write([new ClipboardItem(item)]);
    }"""
    for text in "a\tb", "":
        page.evaluate(script, [text, list(file(picture()))])
        page.locator("#message").press("ControlOrMeta+v")
        expect(page.locator("#message")).to_have_value("a\tb")
    expect(button(page, "Remove image")).to_have_count(1)


def test_a_schema_is_taken_out_of_its_wrapper(page):
    def response_format(given):
        script = """async (text) => {
            document.querySelector("[name=schema]").value = text;
            const { chatSettings } = await import("./page/settings.js");
            return JSON.stringify(chatSettings().response_format);
        }"""
        return json.loads(page.evaluate(script, json.dumps(given)))

    schema = {"type": "object", "properties": {"schema": {"type": "string"}}}
    named = {"name": "a", "strict": True, "schema": schema}
    whole, flat = {"type": "json_schema", "json_schema": named}, {"type": "json_schema", **named}
    for given in named, whole, flat, {"response_format": whole}, {"format": flat}:
        assert response_format(given) == whole
    assert response_format(schema)["json_schema"] == {"name": "reply", "schema": schema}
    assert response_format({"type": "json_object"}) == {"type": "json_object"}
    with pytest.raises(Error, match="would allow any reply"):
        response_format({"name": "Ada", "age": 36})


def test_two_calls_of_one_tool(scripted_app, page):
    page.get_by_text("Tools", exact=True).click()
    button(page, "Use an example").click()
    scripted_app.model.script = "\n".join(
        call("get_weather", city=city) for city in ("Oslo", "Rome")
    )
    ask(page)
    scripted_app.model.script = "Go south."
    page.get_by_label(re.compile("1. Result of get_weather.*Oslo")).fill("Rain\nWind")
    page.keyboard.press("Enter")
    expect(page.get_by_label(re.compile("2. Result of get_weather.*Rome"))).to_be_focused()
    reload(page)
    page.get_by_label("Rome").fill("Sun")
    page.keyboard.press("Enter")
    expect(page.locator(".reply[aria-busy=false]").nth(1)).to_contain_text("Go south.")
    _, asked, *results = page.bodies()[-1]["messages"]
    assert [one["content"] for one in results] == ["Rain\nWind", "Sun"]
    assert [one["tool_call_id"] for one in results] == [one["id"] for one in asked["tool_calls"]]


@pytest.mark.slow
def test_no_model_and_many_on_a_phone(browser, scripted_app):
    names = [f"an-organisation/A-Long-Name-30B-A3B-Instruct-GGUF:Q{bits}" for bits in range(30)]
    listed = []
    with browser.new_page(**PHONE) as page:
        page.route("**/v1/models", lambda route: route.fulfill(json={"data": listed}))
        page.route("**/completions", lambda route: None)  # The model loads for ever.
        page.goto(origin(scripted_app))
        expect(page.get_by_text("tokenmill pull")).to_be_visible()

        listed += [{"id": name, "task": "generate", "loaded": name == names[5]} for name in names]
        page.reload()
        expect(page.get_by_label("Model")).to_have_value(names[5])
        page.get_by_label("Model").select_option(names[8])
        page.reload()
        shown = page.locator("#model-name")
        expect(shown).to_have_text(names[8])
        assert shown.evaluate("name => name.scrollWidth == name.clientWidth")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        button(page, "Why is the sky blue?").tap()
        expect(page.locator(".reply")).to_contain_text(f"Loading {names[8]}")
        button(page, "Stop").click()
        expect(page.locator(".reply")).to_contain_text("stopped before any answer")
        button(page, "History").tap()
        page.get_by_role("link", name="Why is the sky blue?").tap()
        expect(page.locator(".reply")).to_be_visible()


@pytest.mark.slow
def test_the_live_view(scripted_app, page):
    scripted_app.model.script = "Yes."
    expect(tile(page, "Cache hits")).to_contain_text("0 of 0 prompt tokens")
    chat = {"messages": [{"role": "user", "content": "Live. " * 30}]}
    usages = [
        scripted_app.http.post("/v1/chat/completions", json=chat).json()["usage"] for _ in "12"
    ]
    hits = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    asked = sum(usage["prompt_tokens"] for usage in usages)
    expect(tile(page, "Cache hits")).to_contain_text(f"{hits / asked:.0%}{hits} of {asked} prompt")
    expect(tile(page, "Time to first token")).to_contain_text(re.compile(r"\d m?smean of 2 "))
    expect(page.get_by_text("Workers")).to_be_hidden()
    page.route("**/metrics", lambda route: route.abort())
    expect(page.locator("#state")).to_have_text("unreachable")


@pytest.mark.slow
def test_a_phone_shows_one_view_and_nothing_sticks_out(browser, scripted_app):
    scripted_app.model.script = f"{'wide' * 20}\n```\n{'wide ' * 20}\n```"
    with visit(browser.new_page(**PHONE), origin(scripted_app)) as page:
        button(page, "Why is the sky blue?").tap()
        expect(page.locator("footer")).to_be_visible()
        for name in "Settings", "Live", "Chat":
            button(page, name).tap()
            expect(page.locator("main:visible, aside:visible")).to_have_id(name.lower())
            widths = (
                "[...document.querySelectorAll('html, aside, #scroller')].map(e => e.scrollWidth)"
            )
            assert max(page.evaluate(widths)) == 360


@pytest.mark.slow
def test_on_a_router_with_two_models(tab, tiny, tmp_path):
    flags = str(save_vlm(tmp_path)), "--served-model-name=chat", "--served-model-name=eye"
    with (
        serving(tiny, *flags, "--threads=1") as (first, doomed),
        serving(tiny, *flags, "--threads=1") as (second, _),
        routing([first, second], "--api-key=k") as (router, _),
        visit(tab, router) as page,
    ):
        page.get_by_label("API key").fill("k")
        page.keyboard.press("Enter")
        expect(page.locator("#workers .up")).to_have_count(2)
        page.get_by_label("Model").select_option("eye")
        page.get_by_label("Max tokens").fill("9")
        page.get_by_label("Seed").fill("1")
        page.get_by_label("Colour tokens").check()
        attach(page, picture())
        reply = ask(page)
        expect(page.locator("#text-only")).to_have_attribute("hidden", "")

        # The page shows the scores that the same request gets from a worker alone.
        body = page.bodies()[-1] | {"stream": False}
        assert body["model"] == "eye"
        [choice] = httpx2.post(f"{second}/v1/chat/completions", json=body, timeout=60).json()[
            "choices"
        ]
        chances = "spans => spans.map(span => +span.style.getPropertyValue('--chance'))"
        scores = [math.exp(one["logprob"]) for one in choice["logprobs"]["content"]]
        assert reply.locator(".tokens span").evaluate_all(chances) == pytest.approx(
            scores, abs=5e-4
        )
        reply.locator(".tokens").press("ArrowRight")
        assert reply.locator(".rivals code").count() in (5, 6)

        # The router counts the drafts that its workers checked for it.
        guessed = {"prompt": "Hi", "max_tokens": 99, "temperature": 0, "ignore_eos": True}
        for _ in "12":
            done = httpx2.post(f"{router}/v1/completions", json=guessed, headers=KEY, timeout=60)
            guessed["prediction"] = done.json()["choices"][0]["text"]
        drafted, kept = (
            sum(metric(one, f"vllm:spec_decode_num_{name}_tokens_total") for one in (first, second))
            for name in ("draft", "accepted")
        )
        assert drafted
        expect(tile(page, "Draft acceptance")).to_contain_text(f"{kept:.0f} of {drafted:.0f} ")

        doomed.kill()
        expect(page.locator("#workers li", has_text=first.removeprefix("http://"))).to_contain_text(
            "down"
        )


def with_models(page, *inputs):
    chat = {"id": "m", "task": "generate", "input_modalities": ["text", *inputs]}
    models = {"data": [chat, {"id": "ear", "task": "transcribe"}]}
    page.route("**/v1/models", lambda route: route.fulfill(json=models))
    page.reload()


def record(page):
    button(page, "Record").click()
    button(page, "Stop recording").click(delay=400)


def test_a_video_and_a_recording_go_to_a_model_that_reads_them(page):
    with_models(page, "video", "audio")
    data = clip([picture()] * 2, format="webm", codec="libvpx")
    chosen = {"name": "a.webm", "mimeType": "video/webm", "buffer": data}
    page.locator("#files").set_input_files(chosen)
    expect(button(page, "Remove video")).to_be_visible()
    record(page)
    expect(button(page, "Remove audio")).to_be_visible()
    with page.expect_request("**/completions"):
        send(page)
    video, audio, _ = page.bodies()[-1]["messages"][0]["content"]
    assert video["video_url"]["url"] == f"data:video/webm;base64,{base64.b64encode(data).decode()}"
    recorded = base64.b64decode(audio["audio_url"]["url"].partition(";base64,")[2])
    assert sum(map(len, decode_audio(recorded, 16_000))) > 0


def test_a_recording_is_transcribed_for_a_model_that_cannot_hear(page):
    with_models(page)
    page.route("**/transcriptions", lambda route: route.fulfill(json={"text": " there."}))
    page.locator("#message").fill("Hi")
    with page.expect_request("**/v1/audio/transcriptions") as sent:
        record(page)
    assert sent.value.headers["content-type"].startswith("multipart/form-data")
    expect(page.locator("#message")).to_have_value("Hi there.")
