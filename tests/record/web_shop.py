"""A web server with one slow function and one blocking call. It ends after a GET of /quit."""

import http.server
import threading
import time
from pathlib import Path


def add_up_prices():
    end = time.thread_time() + 0.008
    while time.thread_time() < end:
        total = sum([price * 3 % 7 for price in range(5000)])  # slow
    return total


def ask_warehouse(seconds):
    time.sleep(seconds)  # blocking


class ShopHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/quit":
            threading.Thread(target=self.server.shutdown).start()
        start = time.monotonic()
        total = add_up_prices()
        # On a busy machine the sum waits for a CPU, and the planted wait must be the longer one.
        ask_warehouse(max(0.2, 2 * (time.monotonic() - start)))
        self.send_response(200, str(total))
        self.end_headers()

    def log_message(self, *_):
        pass


with http.server.ThreadingHTTPServer(("127.0.0.1", 0), ShopHandler) as server:
    server.daemon_threads = False
    Path("port").write_text(f"{server.server_port}\n")
    server.serve_forever(0.05)
