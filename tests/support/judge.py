"""A judge on loopback."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-not-to-be-written-down"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.keys.add(self.headers["Authorization"])
        self.answer(200, {"data": [{"id": "only-model"}]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(body)
            server.keys.add(self.headers["Authorization"])
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
            status = server.statuses.pop(0) if server.statuses else 200
        time.sleep(0.02)
        with server.lock:
            server.busy -= 1
        if server.refuses_temperature and "temperature" in body:
            return self.answer(400, {"error": {"message": "Unsupported value: 'temperature'", "param": "temperature"}})
        said = server.reply(body["messages"][-1]["content"])  # text, or a status and a whole body
        if isinstance(said, tuple):
            return self.answer(*said)
        reply = {"choices": [{"message": {"role": "assistant", "content": said}}]}
        reply = reply if server.body is None else server.body
        self.answer(status, reply if status == 200 else {"error": {"message": f"No, {self.headers['Authorization']}"}})

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(requests=[], keys=set(), statuses=[], busy=0, most_busy=0, lock=threading.Lock())
        server.refuses_temperature = False
        server.body = None  # in place of a chat completion
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.reply = lambda prompt: "Yes." if 'Candidate answer: "couch' in prompt else "<think>yes</think> NO"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
