"""Runs the server on loopback: in a thread of this process, so that a test can steer the model."""

import json
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import openai

from specdec_cli.server.guard import Access
from specdec_cli.server.jobs import Jobs
from specdec_cli.server.listening import Server, base_url, listen
from specdec_cli.server.requests import CHAT
from specdec_cli.ui.progress import TerminalReporter
from specdec_cli.ui.request_log import RequestLog

HELLO = [{"role": "user", "content": "Hello"}]


class Served:
    def __init__(self, model, url):
        self.model, self.port = model, int(url.rpartition(":")[2].removesuffix("/v1"))
        http_client = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0, timeout=60, http_client=http_client)

    def chat(self, messages=HELLO, **fields):
        return self.client.chat.completions.create(model="any", messages=messages, **fields)

    def send(self, body=None, path=CHAT, **headers):
        """Returns the open connection."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = body if body is None or isinstance(body, bytes) else json.dumps({"messages": HELLO} | body)
        connection.request(
            "GET" if body is None else "POST", path, data, {"Content-Type": "application/json"} | headers
        )
        return connection

    def ask(self, body=None, path=CHAT, **headers):
        with closing(self.send(body, path, **headers)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)


@contextmanager
def serving(model, max_waiting=8, **access):
    access = Access(**access)
    log = RequestLog(TerminalReporter(quiet=False))
    with listen("127.0.0.1", 0, access) as listener, closing(Jobs(model, max_waiting, log)) as jobs:
        server, served = Server(jobs, access), Served(model, base_url(listener))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with served.client:
                yield served
        finally:
            server.handle_exit(0, None)
            thread.join()
