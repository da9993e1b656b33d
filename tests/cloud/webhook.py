"""Gives a Pod what the webhook of EKS gives it for IRSA, and points it at the stand-in for STS."""

from typing import Any


def patch(pod: dict[str, Any], sts_url: str) -> list[dict[str, Any]]:
    directory = "/var/run/secrets/eks.amazonaws.com/serviceaccount"
    sources = [
        {"serviceAccountToken": {"audience": "sts.amazonaws.com", "path": "token"}},
        {"configMap": {"name": "kube-root-ca.crt"}},
    ]
    variables = {
        "AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/" + pod["spec"]["serviceAccountName"],
        "AWS_WEB_IDENTITY_TOKEN_FILE": directory + "/token",
        "AWS_ENDPOINT_URL_STS": sts_url,
        "SSL_CERT_FILE": directory + "/ca.crt",
    }
    additions = [
        ("/spec/volumes/-", {"name": "aws", "projected": {"sources": sources}}),
        ("/spec/containers/0/volumeMounts/-", {"name": "aws", "mountPath": directory}),
        *(("/spec/containers/0/env/-", {"name": name, "value": value}) for name, value in variables.items()),
    ]
    return [{"op": "add", "path": path, "value": value} for path, value in additions]
