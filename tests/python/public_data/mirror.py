"""A mirror on loopback, which can misbehave as real servers do."""

import contextlib
import http.server
import threading


class Mirror(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/data/"
        self.files = {}
        # (name, first byte asked for)
        self.requests = []
        # What goes wrong with the next requests, in order.
        self.faults = []
        self.closing = threading.Event()
        # A "pause" lasts until this is set.
        self.resumed = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.resumed.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        with contextlib.suppress(ConnectionError):
            self._answer(self.server, self.path.removeprefix("/data/"))

    def _answer(self, server, name):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.requests.append((name, start))
        fault = server.faults.pop(0) if server.faults else None
        if name not in server.files or isinstance(fault, int):
            return self.send_error(fault or 404)
        if fault == "mute":
            return server.closing.wait(30)
        content = server.files[name]
        start = 0 if fault == "no ranges" else start
        if start >= len(content):
            return self.send_error(416)
        body = content[start:]
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        if fault != "no length":
            self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Type", "text/html" if fault == "page" else "application/gzip")
        self.end_headers()
        if fault == "trickle":
            for byte in body:
                self.wfile.write(bytes([byte]))
                if server.closing.wait(0.02):
                    break
            return None
        self.wfile.write(body[: len(body) // 2])
        if fault == "stall":
            server.closing.wait(30)
        if fault == "pause":
            server.resumed.wait()
        if fault not in ("cut", "stall"):
            self.wfile.write(body[len(body) // 2 :])
        return None

    def log_message(self, *_):
        pass
