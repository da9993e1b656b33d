"""Issues and checks short-lived credentials. Each carries its own expiry, so any process can check it.

AWS signatures are checked by making them again with AWS's own libraries.
"""

import base64
import hashlib
import json
import secrets
import threading
import time
from datetime import UTC, datetime
from typing import Any
from unittest.mock import patch
from urllib.parse import parse_qs, urlsplit

import botocore.session
from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
from botocore.credentials import CredentialProvider, Credentials

REGION = "eu-west-1"
SCOPES = {
    "azure": "https://ossrdbms-aad.database.windows.net/.default",
    "google": "https://www.googleapis.com/auth/sqlservice.login",
}
GOOGLE_KAFKA_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
EMAIL = "relay@shop.iam.gserviceaccount.com"

_one_clock = threading.Lock()
_rds = botocore.session.get_session().create_client("rds", REGION, aws_access_key_id="-", aws_secret_access_key="-")


class Refused(Exception):
    pass


def require(condition: object, why: str) -> None:
    if not condition:
        raise Refused(why)


def encode(value: object) -> str:
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")


def decode(part: str) -> bytes:
    require("=" not in part, "base64 is padded")
    return base64.urlsafe_b64decode(part + "==")


def claims(jwt: str) -> dict[str, Any]:
    return json.loads(decode(jwt.split(".")[1]))


def issue(subject: str, scope: str, expiry: float) -> str:
    """Every credential holds `s3cret`, which the tests look for in logs."""
    body = {"sub": subject, "scope": scope, "exp": expiry, "jti": secrets.token_hex(600)}
    return f"{encode({'alg': 'none'})}.{encode(body)}.s3cretAA"


def check(token: str, scope: str) -> dict[str, Any]:
    found = claims(token)
    require(found["scope"] == scope, f"the scope is {found['scope']}")
    require(found["exp"] > time.time(), "expired")
    return found


def aws_keys(subject: str, expiry: int) -> dict[str, str]:
    key_id = "ASIA" + secrets.token_hex(8).upper()
    return {
        "AccessKeyId": key_id,
        "SecretAccessKey": _aws_secret(key_id),
        "SessionToken": issue(subject, "aws", expiry) + "/+=",
        "Expiration": datetime.fromtimestamp(expiry, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
    }


def _aws_secret(key_id: str) -> str:
    return "s3cret/" + hashlib.sha256(key_id.encode()).hexdigest()


def _parts(url: str) -> tuple[str, str, dict[str, list[str]]]:
    split = urlsplit(url)
    query = parse_qs(split.query)
    query.pop("User-Agent", None)
    return split.netloc, split.path, query


def _check_signed(url: str, sign: Any) -> dict[str, Any]:
    query = parse_qs(urlsplit(url).query)
    key_id, session = query["X-Amz-Credential"][0].split("/")[0], query["X-Amz-Security-Token"][0]
    signed_at = datetime.strptime(query["X-Amz-Date"][0], "%Y%m%dT%H%M%S%z")
    with _one_clock, patch("botocore.auth.get_current_datetime", return_value=signed_at):
        expected = sign(Credentials(key_id, _aws_secret(key_id), session))
    require(_parts(url) == _parts(expected), "AWS's library makes another token")
    require(abs(time.time() - signed_at.timestamp()) < 900, "expired")
    return check(session, "aws")


def check_for_postgres(cloud: str, host: str, port: int, user: str, token: str) -> dict[str, Any]:
    if cloud != "aws":
        return check(token, SCOPES[cloud])

    def sign(keys: Credentials) -> str:
        _rds._request_signer._credentials = keys
        return "https://" + _rds.generate_db_auth_token(host, port, user)

    return _check_signed("https://" + token, sign)


def check_for_kafka(host: str, token: str) -> dict[str, Any]:
    if "." not in token:
        url = decode(token).decode()
        require(url.startswith("https://") and "User-Agent=" in url, "it is no URL with a user agent")
        return _check_signed(url, _sign_for_msk)
    header, body, last = token.split(".")
    if json.loads(decode(header)) == {"typ": "JWT", "alg": "GOOG_OAUTH2_TOKEN"}:
        found, said = check(decode(last).decode(), GOOGLE_KAFKA_SCOPE), json.loads(decode(body))
        require((said["iss"], said["sub"]) == ("Google", EMAIL), "the claims are wrong")
        require(said["iat"] <= time.time() and abs(said["exp"] - found["exp"]) < 5, "the times are wrong")
        return found
    return check(token, "confluent" if claims(token)["sub"] == "confluent" else f"https://{host}/.default")


def _sign_for_msk(keys: Credentials) -> str:
    class Given(CredentialProvider):
        def load(self) -> Credentials:
            return keys

    token, _ = MSKAuthTokenProvider.generate_auth_token_from_credentials_provider(REGION, Given())
    return decode(token).decode()
