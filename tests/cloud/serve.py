"""Stands in for the token services of three clouds, and checks tokens for PostgreSQL and Kafka.

    serve.py HOST HTTPS_PORT HTTP_PORT LDAP_PORT LIFETIME_SECONDS

It reads server.crt, server.key and the public key google.pem. PostgreSQL asks over LDAP, and Kafka over HTTP.
"""

import base64
import json
import socketserver
import ssl
import sys
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import google.auth.jwt
import tokens
import webhook
from tokens import Refused, require

HOST, LIFETIME = sys.argv[1], int(sys.argv[5])
METADATA = "/computeMetadata/v1/instance/service-accounts/default/"

requests: list[dict[str, Any]] = []
logins: list[dict[str, Any]] = []
outage = threading.Event()


def subject_of(assertion: str, audience: str) -> str:
    found = tokens.claims(assertion)
    require(found["aud"] == [audience] and found["exp"] > time.time(), "the assertion is for another use")
    return found["sub"]


def oauth(subject: str, scope: str) -> dict[str, Any]:
    token = tokens.issue(subject, scope, time.time() + LIFETIME)
    return {"access_token": token, "expires_in": LIFETIME, "token_type": "Bearer"}


def grant(path: str, fields: dict[str, str], headers: dict[str, str]) -> object:
    expiry = int(time.time()) + LIFETIME
    if fields.get("Action") == "AssumeRoleWithWebIdentity":
        keys = tokens.aws_keys(subject_of(fields["WebIdentityToken"], "sts.amazonaws.com"), expiry)
        elements = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
        return (
            '<AssumeRoleWithWebIdentityResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/">'
            f"<AssumeRoleWithWebIdentityResult><Credentials>{elements}</Credentials></AssumeRoleWithWebIdentityResult>"
            "</AssumeRoleWithWebIdentityResponse>"
        )
    if path == "/v1/credentials":
        keys = tokens.aws_keys(subject_of(headers["authorization"], "pods.eks.amazonaws.com"), expiry)
        return {"Token": keys.pop("SessionToken"), **keys}
    if path == "/tenant/oauth2/v2.0/token":
        return oauth(subject_of(fields["client_assertion"], "api://AzureADTokenExchange"), fields["scope"])
    if path == "/google/token":
        with open("google.pem") as key:
            found = google.auth.jwt.decode(fields["assertion"], key.read())
        fields["assertion"] = json.dumps({name: found[name] for name in sorted(found) if name not in ("iat", "exp")})
        return oauth(found["iss"], found["scope"])
    if path == "/confluent/token":
        return oauth("confluent", "confluent")
    require(headers.get("metadata-flavor") == "Google", "the header Metadata-Flavor is missing")
    if path == METADATA + "token":
        return oauth(tokens.EMAIL, fields["scopes"])
    require(path == METADATA and fields == {"recursive": "true"}, "there is no such path")
    return {"email": tokens.EMAIL, "scopes": [], "aliases": ["default"]}


def log_in(server: str, check: Callable[[], dict[str, Any]]) -> dict[str, Any] | None:
    try:
        found = check()
    except (Refused, LookupError, ValueError) as error:
        logins.append({"server": server, "refusal": repr(error)})
        return None
    logins.append({"server": server, "subject": found["sub"], "expiry": found["exp"]})
    return found


class Web(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        status, answer = self.answer(url.path, url.query, body)
        is_text = isinstance(answer, str)
        content = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/xml" if is_text else "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Metadata-Flavor", "Google")
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def answer(self, path: str, query: str, body: str) -> tuple[int, object]:
        match path:
            case "/seen":
                return 200, {"requests": requests, "logins": logins}
            case "/down":
                return 200, outage.set()
            case "/up":
                return 200, outage.clear()
            case "/kafka/token":
                found = log_in("kafka", lambda: tokens.check_for_kafka(HOST, body))
                return (200, f"{found['sub']} {int(found['exp'] * 1000)}") if found else (403, "")
            case "/webhook":
                review = json.loads(body)["request"]
                patch = json.dumps(webhook.patch(review["object"], f"https://{HOST}:{sys.argv[2]}"))
                patch = base64.b64encode(patch.encode()).decode()
                response = {"uid": review["uid"], "allowed": True, "patchType": "JSONPatch", "patch": patch}
                return 200, {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
        if outage.is_set():
            return 503, ""
        fields = dict(parse_qsl(body or query))
        headers = {name.lower(): value for name, value in self.headers.items()}
        proof = {name: headers[name] for name in ("authorization", "metadata-flavor") if name in headers}
        requests.append({"method": self.command, "path": path, "fields": fields, "headers": proof})
        try:
            return 200, grant(path, fields, headers)
        except (Refused, LookupError, ValueError):
            # A real service may quote what it was sent.
            return 400, {"error": "invalid_client", "error_description": body}

    def log_message(self, format: str, *args: object) -> None:
        pass


def element(data: bytes) -> tuple[bytes, bytes]:
    """The content of the first element in BER, and what follows it."""
    start = 2 + (data[1] & 0x7F if data[1] & 0x80 else 0)
    end = start + (int.from_bytes(data[2:start]) if start > 2 else data[1])
    return data[start:end], data[end:]


class Ldap(socketserver.StreamRequestHandler):
    """Answers one simple bind, whose name is `CLOUD HOST PORT USER`."""

    def handle(self) -> None:
        head = self.rfile.read(2)
        size = int.from_bytes(self.rfile.read(head[1] & 0x7F)) if head[1] & 0x80 else head[1]
        message_id, rest = element(self.rfile.read(size))
        _version, rest = element(element(rest)[0])
        name, rest = element(rest)
        cloud, host, port, user = name.decode().split()
        token = element(rest)[0].decode()
        found = log_in("postgres", lambda: tokens.check_for_postgres(cloud, host, int(port), user, token))
        result = bytes([0x61, 7, 0x0A, 1, 0 if found else 49, 4, 0, 4, 0])
        answer = bytes([2, len(message_id)]) + message_id + result
        self.wfile.write(bytes([0x30, len(answer)]) + answer)


def main() -> None:
    https_port, http_port, ldap_port = map(int, sys.argv[2:5])
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("server.crt", "server.key")
    https = ThreadingHTTPServer((HOST, https_port), Web)
    https.socket = tls.wrap_socket(https.socket, server_side=True, do_handshake_on_connect=False)
    socketserver.ThreadingTCPServer.allow_reuse_address = True
    for server in (https, socketserver.ThreadingTCPServer((HOST, ldap_port), Ldap)):
        threading.Thread(target=server.serve_forever, daemon=True).start()
    ThreadingHTTPServer((HOST, http_port), Web).serve_forever()


main()
