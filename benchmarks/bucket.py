"""A folder served as a read-only S3 bucket on loopback, with a delay before each answer.

The kernel sends each range straight from its file, so that the server is not what is measured.
Run as `python -m benchmarks.bucket FOLDER SECONDS`. It prints its port, and ends with its input.
"""

import json
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

PAGE = 1000  # keys in one answer to a listing, as on S3


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self) -> None:
        server, url = self.server, urlsplit(self.path)
        if url.path == "/counts":
            return self.answer(200, json.dumps({**server.counts, "cpu": time.process_time()}))
        time.sleep(server.delay)
        server.counts["requests"] += 1
        if not (key := unquote(url.path).lstrip("/").partition("/")[2]):
            return self.answer(200, self.listing(dict(parse_qsl(url.query))))
        if (size := server.sizes.get(key)) is None:
            return self.answer(404, "<Error><Code>NoSuchKey</Code></Error>")
        first, last = self.headers.get("Range", "bytes=0-")[6:].split("-")
        start, stop = int(first), min(int(last or size) + 1, size)
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", str(stop - start))
        self.send_header("ETag", server.tag)
        self.end_headers()
        if self.command == "GET":
            server.counts["bytes"] += stop - start
            with (server.folder / key).open("rb") as file:
                self.connection.sendfile(file, start, stop - start)
        return None

    do_HEAD = do_GET

    def listing(self, query: dict[str, str]) -> str:
        prefix, entries = query.get("prefix", ""), {}
        for key, size in self.server.sizes.items():
            if not key.startswith(prefix):
                continue
            if query.get("delimiter") and (cut := key.find("/", len(prefix)) + 1):
                folder = f"<Prefix>{escape(key[:cut])}</Prefix>"
                entries[key[:cut]] = f"<CommonPrefixes>{folder}</CommonPrefixes>"
            else:
                facts = f"<Key>{escape(key)}</Key><Size>{size}</Size><ETag>{self.server.tag}</ETag>"
                entries[key] = f"<Contents>{facts}</Contents>"
        start = int(query.get("continuation-token", 0))
        page = list(entries.values())[start : start + int(query.get("max-keys", PAGE))]
        more = (stop := start + len(page)) < len(entries)
        head = f"<KeyCount>{len(page)}</KeyCount><IsTruncated>{str(more).lower()}</IsTruncated>"
        token = f"<NextContinuationToken>{stop}</NextContinuationToken>" if more else ""
        return f"<ListBucketResult>{head}{token}{''.join(page)}</ListBucketResult>"

    def answer(self, status: int, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body := text.encode())))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_: object) -> None:
        pass


class Bucket(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, folder: Path, delay: float) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        self.sizes = {str(path.relative_to(folder)): path.stat().st_size for path in files}
        self.folder, self.delay, self.tag = folder, delay, f'"{time.time_ns():x}"'
        self.counts = Counter(requests=0, bytes=0)

    def handle_error(self, *arguments: object) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # a client may drop a download
            super().handle_error(*arguments)


if __name__ == "__main__":
    bucket = Bucket(Path(sys.argv[1]), float(sys.argv[2]))
    threading.Thread(target=bucket.serve_forever, daemon=True).start()
    print(bucket.server_port, flush=True)
    sys.stdin.read()
