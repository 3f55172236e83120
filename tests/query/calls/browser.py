"""Opens a timeline in the Performance panel of Chromium, and asks what that has drawn."""

import json
import os
import subprocess
from itertools import count

from support import require

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync
--disable-background-networking --disable-component-update --remote-debugging-pipe"""
PANEL = "devtools://devtools/bundled/devtools_app.html?panel=timeline"
OPEN = """(async () => {
    const UI = await import("./ui/legacy/legacy.js");
    async function until(attempt) {
        for (let tries = 0; tries < 2000; tries++) {
            const result = await (async () => attempt())().catch(() => null);
            if (result) return result;
            await new Promise(done => setTimeout(done, 100));
        }
        throw new Error(`in vain: ${attempt}`);
    }
    const panel = await until(() => UI.InspectorView.InspectorView.instance().panel("timeline"));
    await panel.loadFromFile(new File([%s], "timeline.json"));
    const chart = panel.getFlameChart().getMainDataProvider();
    await until(() => panel.hasActiveTrace() && chart.timelineData().entryLevels.length);
    const {entryLevels, entryTotalTimes} = chart.timelineData();
    return [...entryLevels].map((level, n) => {
        const {tid, args} = chart.eventByIndex(n);
        return {name: chart.entryTitle(n), level, ms: entryTotalTimes[n], tid, args};
    });
})()"""


def viewed(timeline, profile):
    """Each slice of the flame chart, with the row in which it lies."""
    flags = [*FLAGS.split(), f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    # The browser takes its orders on descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 0<&- 1>&2', "sh", require("chromium"), *flags]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **pipes) as browser:
        numbers = count(1)

        def messages():
            rest = b""
            while data := browser.stdout.read1():
                *whole, rest = (rest + data).split(b"\0")
                yield from map(json.loads, whole)

        answers = messages()

        def ask(method, session=None, until=None, **params):
            order = {"id": next(numbers), "method": method, "params": params}
            order |= {"sessionId": session} if session else {}
            browser.stdin.write(json.dumps(order).encode() + b"\0")
            browser.stdin.flush()
            if until:
                return next(each for each in answers if each.get("method") == until)
            return next(each for each in answers if each.get("id") == order["id"])["result"]

        try:
            tab = ask("Target.createTarget", url="about:blank")
            session = ask("Target.attachToTarget", flatten=True, **tab)["sessionId"]
            ask("Page.enable", session)
            ask("Page.navigate", session, "Page.loadEventFired", url=PANEL)
            script = OPEN % json.dumps(timeline)
            options = {"awaitPromise": True, "returnByValue": True}
            answer = ask("Runtime.evaluate", session, expression=script, **options)
        finally:
            browser.terminate()
    assert "exceptionDetails" not in answer, answer
    return answer["result"]["value"]
