"""A review that is served on loopback, and a client for it."""

import json
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import NamedTuple

from aedfast.review.search_review import open_review
from aedfast.review.server import ReviewApp, bind_loopback


class Response(NamedTuple):
    status: int
    body: bytes
    headers: object


class Client:
    def __init__(self, port, token, review=None, ticket=None):
        self.port, self.token, self.review, self.ticket = port, token, review, ticket
        self.address = f"http://127.0.0.1:{port}/?token={token}"

    def request(self, target, values=None, **headers):
        """GET, or POST the values. The target is sent as it is, so it needs its own token."""
        body = None if values is None else json.dumps(values)
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            headers = {"Content-Type": "application/json"} | headers
            connection.request("POST" if body else "GET", f"/{target}", body, headers)
            response = connection.getresponse()
            return Response(response.status, response.read(), response.headers)

    def post(self, path, **values):
        response = self.request(f"{path}?token={self.token}", values)
        assert response.status == 200, response.body
        return json.loads(response.body)

    def post_verdict(self, clip, present):
        return self.post("verdict", clip=clip, marks=[{"label": clip["label"], "present": present}])


@contextmanager
def serve_session(opening):
    """Yield a client of the review that ``opening`` opens. The model is saved beside the table."""
    with opening as review:
        app = ReviewApp(review, review.table.path.with_suffix(".aed"))
        with bind_loopback(0) as listener, app.create_server(listener) as server:
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            try:
                yield Client(server.port, app.token, review, app.ticket)
            finally:
                server.shutdown()


def serve_review(index, table, examples, model_path=None):
    return serve_session(open_review(index, table, examples, model_path))
