"""Headless Firefox, driven over WebDriver BiDi: Playwright drives only a build of its own."""

import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.server import PATIENCE, wait_for

ENTER, ESCAPE = "\ue007", "\ue00c"
OFFLINE = {
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.newtabpage.enabled": False,
    "browser.region.network.url": "",
    "browser.safebrowsing.downloads.enabled": False,
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "toolkit.telemetry.enabled": False,
    "toolkit.telemetry.unified": False,
}
FEW_PROCESSES = {"dom.ipc.processPrelaunch.enabled": False, "fission.autostart": False}


@contextmanager
def firefox(folder):
    """Gives a tab, with its profile in `folder`. Fails if a page throws."""
    path = shutil.which("firefox-esr") or shutil.which("firefox")
    if not path:
        pytest.skip("needs Firefox on the PATH")
    connect = pytest.importorskip("websockets.sync.client").connect
    preferences = (OFFLINE | FEW_PROCESSES).items()
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});" for name, value in preferences)
    (folder / "user.js").write_text("\n".join(lines))
    command = [path, "--headless", "--no-remote", "--profile", folder, "--remote-debugging-port=0"]
    # Without the second, a release ignores the address of its remote settings.
    env = {
        "HOME": str(folder),
        "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1",
        "MOZ_CRASHREPORTER_DISABLE": "1",
    }
    log = folder / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=os.environ | env, stdout=output, stderr=output) as process,
    ):
        try:
            address = wait_for(lambda: re.search(r"listening on (ws://\S+)\n", log.read_text()))[1]
            with connect(f"{address}/session", proxy=None, max_size=None) as socket:
                tab = FirefoxTab(socket)
                yield tab
                assert not tab.faults
                tab.call("browser.close")
            process.wait(PATIENCE)
        finally:
            process.kill()


class FirefoxTab:
    def __init__(self, socket):
        self._socket, self.faults = socket, []
        self.call("session.new", capabilities={})
        self.call("session.subscribe", events=["log.entryAdded"])
        self.context = self.call("browsingContext.getTree")["contexts"][0]["context"]

    def call(self, method, **params):
        self._socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        while (answer := json.loads(self._socket.recv(PATIENCE)))["type"] == "event":
            if answer["params"].get("type") == "javascript":
                self.faults.append(answer["params"]["text"])
        assert answer["type"] == "success", answer
        return answer["result"]

    def visit(self, url):
        self.call("browsingContext.navigate", context=self.context, url=url, wait="complete")

    def evaluate(self, expression):
        outcome = self.call(
            "script.evaluate",
            expression=f"(async () => JSON.stringify((await ({expression})) ?? null))()",
            target={"context": self.context},
            awaitPromise=True,
        )
        assert outcome["type"] == "success", outcome
        return json.loads(outcome["result"]["value"])

    def wait_for(self, expression):
        return wait_for(lambda: self.evaluate(expression))

    def wait_for_texts(self, selector, texts):
        nodes = f"[...document.querySelectorAll({selector!r})]"
        wait_for(lambda: self.evaluate(f"{nodes}.map((node) => node.textContent)") == texts)

    def click(self, selector, times=1):
        node = f"document.querySelector({selector!r})"
        self.wait_for(f"{node}?.checkVisibility({{ visibilityProperty: true }})")
        box = self.evaluate(f"{node}.scrollIntoView(), {node}.getBoundingClientRect()")
        x, y = int(box["x"] + box["width"] / 2), int(box["y"] + box["height"] / 2)
        press = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        self._perform("pointer", [{"type": "pointerMove", "x": x, "y": y}, *press * times])

    def type(self, keys):
        kinds = ("keyDown", "keyUp")
        self._perform("key", [{"type": kind, "value": key} for key in keys for kind in kinds])

    def _perform(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        self.call("input.performActions", context=self.context, actions=[source])
