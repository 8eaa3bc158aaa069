"""An S3-compatible server on loopback, and an environment that can reach no other."""

import logging
import os
import threading
from contextlib import contextmanager
from unittest import mock

from werkzeug.serving import make_server

from eigenstream.store import urls

SECRET = "dummy-secret-key"


def environment(endpoint):
    """With dummy keys, no metadata look-ups, and nothing of the user's own configuration."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "FSSPEC_", "BOTO_"))}
    return kept | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }


@contextmanager
def pointed_at(endpoint):
    """This process, and those that it starts."""
    from fsspec.config import conf

    with (
        mock.patch.dict(os.environ, environment(endpoint), clear=True),
        mock.patch.dict(conf, clear=True),
        mock.patch.dict(urls._systems, clear=True),
    ):
        yield


@contextmanager
def serving(app):
    """A WSGI application's address."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    thread = threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        thread.join()


class Storage:
    """Moto's S3, which lists its requests. `before` sees each first, and may give a status."""

    def __init__(self):
        from moto.server import create_backend_app

        self._app = create_backend_app("s3")
        self.requests, self.before = [], lambda method, path: None

    def __call__(self, request, respond):
        method, path = request["REQUEST_METHOD"], request["PATH_INFO"]
        self.requests.append((method, path, request.get("HTTP_RANGE")))
        if status := self.before(method, path):
            respond(status, [("Content-Type", "application/xml")])
            return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
        return self._app(request, respond)
