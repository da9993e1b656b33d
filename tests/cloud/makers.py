"""Has a cloud's own library get a credential, as the environment says.

    makers.py aws|azure|google
"""

import os
import sys

import tokens

match sys.argv[1]:
    case "aws":
        import botocore.session

        botocore.session.get_session().get_credentials().get_frozen_credentials()
    case "azure":
        from azure.identity import WorkloadIdentityCredential

        WorkloadIdentityCredential().get_token(tokens.SCOPES["azure"])
    case "google":
        from google.auth import compute_engine
        from google.auth.transport.requests import Request
        from google.oauth2.service_account import Credentials

        key, scopes = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"), [tokens.SCOPES["google"]]
        if key:
            Credentials.from_service_account_file(key, scopes=scopes).refresh(Request())
        else:
            compute_engine.Credentials(scopes=scopes).refresh(Request())
