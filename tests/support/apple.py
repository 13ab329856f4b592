"""A made-up Apple that signs without the package's code, and Apple's library as the judge."""

import json
from base64 import b64encode
from datetime import UTC, datetime

import jwt
from appstoreserverlibrary.models.Environment import Environment
from appstoreserverlibrary.signed_data_verifier import SignedDataVerifier, VerificationException
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA384
from cryptography.hazmat.primitives.serialization import Encoding

from webhooks.providers.kit.payloads import overlay

from .servers import ROOT

BUNDLE, APP_ID = "com.example.shop", 1234567890
SIGNER, INTERMEDIATE = "1.2.840.113635.100.6.11.1", "1.2.840.113635.100.6.2.1"


def sample(changes=None):
    payload = json.loads((ROOT / "samples/events/app_store.json").read_text())
    return overlay(payload, changes or {})


def certificate(name, key, issuer, issuer_key, ca, mark=None, until=2040):
    names = [x509.Name.from_rfc4514_string(f"CN=Made-up {each}") for each in (issuer, name)]
    dates = [datetime(year, 1, 1, tzinfo=UTC) for year in (2020, until)]
    builder = x509.CertificateBuilder(*names, key.public_key(), 1, *dates)
    for extension, critical in (
        (x509.BasicConstraints(ca, None), True),
        (x509.KeyUsage(not ca, *[False] * 4, ca, ca, False, False), True),
        (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
        (x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), False),
        (mark and x509.UnrecognizedExtension(x509.ObjectIdentifier(mark), b"\x05\x00"), False),
    ):
        builder = builder.add_extension(extension, critical) if extension else builder
    return builder.sign(issuer_key, SHA384()).public_bytes(Encoding.DER)


class Apple:
    def __init__(self, signer_mark=SIGNER, intermediate_mark=INTERMEDIATE, ca=True, until=2040):
        top, middle = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
        self.key = ec.generate_private_key(ec.SECP256R1())
        self.root = certificate("root", top, "root", top, True)
        chain = [
            certificate("signer", self.key, "issuer", middle, False, signer_mark, until),
            certificate("issuer", middle, "root", top, ca, intermediate_mark),
            self.root,
        ]
        self.x5c = [b64encode(each).decode() for each in chain]

    def sign(self, claims, x5c=None):
        return jwt.encode(claims, self.key, "ES256", {"x5c": x5c or self.x5c})

    def body(self, notification, x5c=None, nested_by=None):
        notification = json.loads(json.dumps(notification))
        section = notification.get("data") or notification.get("appData") or {}
        for name in ("transactionInfo", "renewalInfo", "appTransactionInfo"):
            if name in section:
                signed = (nested_by or self).sign(section.pop(name))
                section[f"signed{name[0].upper()}{name[1:]}"] = signed
        return {"signedPayload": self.sign(notification, x5c)}


def oracle_accepts(body, root, environment="Production"):
    verifier = SignedDataVerifier([root], False, Environment(environment), BUNDLE, APP_ID)
    try:
        found = verifier.verify_and_decode_notification(body["signedPayload"])
        if found.data and found.data.signedTransactionInfo:
            verifier.verify_and_decode_signed_transaction(found.data.signedTransactionInfo)
        if found.data and found.data.signedRenewalInfo:
            verifier.verify_and_decode_renewal_info(found.data.signedRenewalInfo)
        if found.appData and found.appData.signedAppTransactionInfo:
            verifier.verify_and_decode_app_transaction(found.appData.signedAppTransactionInfo)
    except VerificationException:
        return False
    return True
