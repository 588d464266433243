"""A stand-in for Google Cloud Storage's JSON API on loopback, and the settings that lead to it."""

import base64
import contextlib
import email
import hashlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import google_crc32c

NAME = "bucket"


class Bucket(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.generations, self.uploads = {}, {}, {}
        self.lock, self.counter = threading.RLock(), itertools.count(1)
        self.fault = None  # The status with which every request fails.
        self.url = f"http://127.0.0.1:{self.server_port}"

    @property
    def environment(self):
        """Each client has its own setting. None may look for credentials or a metadata server."""
        here = self.url.removeprefix("http://")
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "CLOUD_STORAGE_EMULATOR_ENDPOINT": self.url,
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": "/no/credentials",
            "FSSPEC_GCS": '{"token": "anon"}',
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), here),
        }

    def put(self, name, data):
        self.objects[name], self.generations[name] = data, next(self.counter)
        return self.describe(name)

    def download(self, prefix, folder):
        for name, data in dict(self.objects).items():
            if name.startswith(prefix) and not name.endswith("/"):
                (folder / name.removeprefix(prefix)).parent.mkdir(parents=True, exist_ok=True)
                (folder / name.removeprefix(prefix)).write_bytes(data)
        return folder

    def describe(self, name):
        data, time = self.objects[name], "2026-01-01T00:00:00.000Z"
        return {
            "kind": "storage#object",
            "bucket": NAME,
            "name": name,
            "size": str(len(data)),
            "generation": str(self.generations[name]),
            "metageneration": "1",
            "updated": time,
            "timeCreated": time,
            "md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode(),
            "crc32c": base64.b64encode(google_crc32c.value(data).to_bytes(4)).decode(),
        }

    def answer(self, method, target, headers, body):
        """A status, a body that is bytes or JSON, and headers."""
        if self.fault:
            return _error(self.fault)
        url = urlsplit(target)
        query = dict(parse_qsl(url.query))
        if url.path.startswith("/batch/"):
            return self._batch(headers, body)
        route = re.fullmatch(
            rf"(/upload|/download)?/storage/v1/b/{NAME}(/o/?([^/]*))?(.*)", url.path
        )
        if not route:
            return _error(404)
        name = unquote(route[3] or "")
        if route[1] == "/upload":
            return self._upload(query, headers, body)
        if not route[2]:
            return 200, {"kind": "storage#bucket", "name": NAME}, {}
        if not name:
            return self._list(query)
        if name not in self.objects:
            return _error(404)
        if self._differs(name, query):
            return _error(412)
        if query.get("ifGenerationNotMatch") == str(self.generations[name]):
            return 304, b"", {}
        if method == "DELETE":
            del self.objects[name], self.generations[name]
            return 204, b"", {}
        if route[4].startswith("/rewriteTo/"):
            copy = self.put(unquote(route[4].rpartition("/")[2]), self.objects[name])
            return 200, {"done": True, "resource": copy}, {}
        if route[4].startswith("/moveTo/"):
            del self.generations[name]
            return 200, self.put(unquote(route[4].rpartition("/")[2]), self.objects.pop(name)), {}
        if route[4]:
            return _error(404)
        if query.get("alt") == "media":
            return self._download(name, headers.get("Range"))
        return 200, self.describe(name), {}

    def _differs(self, name, query):
        return query.get("ifGenerationMatch") not in (None, str(self.generations.get(name, 0)))

    def _list(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for name in sorted(self.objects):
            inside = query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff")
            if inside and name.startswith(prefix):
                folder, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and query.get("delimiter"):
                    folders.add(f"{prefix}{folder}/")
                else:
                    items.append(self.describe(name))
        return 200, {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}, {}

    def _download(self, name, span):
        data, headers = self.objects[name], {"x-goog-generation": self.generations[name]}
        headers["x-goog-stored-content-length"] = len(data)
        if not span:
            return 200, data, headers
        first, last = span.removeprefix("bytes=").split("-")
        start = int(first) if first else max(0, len(data) - int(last))
        end = min(len(data), int(last) + 1) if first and last else len(data)
        if start >= len(data):
            return _error(416)
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        return 206, data[start:end], headers

    def _upload(self, query, headers, body):
        name = query.get("name")
        if "upload_id" in query:
            name, before = self.uploads[query["upload_id"]]
            body = before + body
            self.uploads[query["upload_id"]] = name, body
            if not headers.get("Content-Range", "").endswith(f"/{len(body)}"):
                return 308, b"", {"Range": f"bytes=0-{len(body) - 1}"}
        elif query["uploadType"] == "resumable":
            upload = str(next(self.counter))
            self.uploads[upload] = name or json.loads(body)["name"], b""
            place = f"{self.url}/upload/storage/v1/b/{quote(NAME)}/o?upload_id={upload}"
            return 200, b"", {"Location": place}
        elif query["uploadType"] == "multipart":
            boundary = b"--" + headers["Content-Type"].split("boundary=")[1].strip('"').encode()
            end = b"\r\n" if boundary + b"\r\n" in body[:200] else b"\n"
            parts = (end + body).split(end + boundary)[1:3]
            metadata, body = (part.split(end + end, 1)[1] for part in parts)
            name = name or json.loads(metadata)["name"]
        return _error(412) if self._differs(name, query) else (200, self.put(name, body), {})

    def _batch(self, headers, body):
        message = email.message_from_bytes(
            f"Content-Type: {headers['Content-Type']}\n\n".encode() + body
        )
        text = ""
        for part in message.get_payload():
            method, target, _ = part.get_payload().split(None, 2)
            status = self.answer(method, target, {}, b"")[0]
            text += "--part\r\nContent-Type: application/http\r\n\r\n"
            text += f"HTTP/1.1 {status} {'No Content' if status == 204 else 'Not Found'}\r\n\r\n"
        return 200, f"{text}--part--".encode(), {"Content-Type": "multipart/mixed; boundary=part"}


def _error(status):
    return status, {"error": {"code": status, "message": f"Status {status}", "errors": []}}, {}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, body, headers = self.server.answer(self.command, self.path, self.headers, body)
        if isinstance(body, dict):
            body, headers["Content-Type"] = json.dumps(body).encode(), "application/json"
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *arguments):
        pass
