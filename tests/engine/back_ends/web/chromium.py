"""Running a script in Chromium, from a server on the loopback address."""

import functools
import http.server
import json
import os
import queue
import signal
import subprocess
import threading

FLAGS = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--no-proxy-server"]
FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
PAGE = """<!doctype html><script type="module">
  const report = (value) => fetch("/", { method: "POST", body: JSON.stringify(value) });
  import("./page.mjs").then((page) => report({ value: page.default }), (error) => report({ error: `${error.stack}` }));
</script>"""


def in_chromium(folder, script):
    """The default export of this module, as JSON. It is written into the folder, which is served."""
    (folder / "index.html").write_text(PAGE)
    (folder / "page.mjs").write_text(script)
    reports = queue.SimpleQueue()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_POST(self):
            reports.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = ["chromium", *FLAGS, *["--no-sandbox"] * (os.geteuid() == 0), f"--user-data-dir={folder / 'profile'}"]
        command.append(f"http://127.0.0.1:{server.server_port}/")
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as browser:
            try:
                report = reports.get(timeout=300)
            finally:
                os.killpg(browser.pid, signal.SIGKILL)
                server.shutdown()
    assert "error" not in report, report["error"]
    return report["value"]
