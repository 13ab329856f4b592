"""A vendor's other products, which a class cannot verify, are refused by name."""

import pytest

from webhooks import providers

NOTICE = b'{"type": "ach.notificationOfChange", "data": {"notificationOfChange": {}}}'
SENDGRID_KEY = providers.SendGrid().delivery_composer().stand_in("")[1]


def multipart(name):
    return b'--x\r\nContent-Disposition: form-data; name="%s"\r\n\r\n1\r\n--x--\r\n' % name


@pytest.mark.parametrize(
    ("name", "body", "headers", "logged"),
    [
        ("PayPal", b"txn_id=1&verify_sign=A", {}, "IPN is not supported"),
        ("Paddle", b"alert_id=1&p_signature=A", {}, "Paddle Classic is not supported"),
        ("Paddle", multipart(b"p_signature"), {}, "Paddle Classic is not supported"),
        ("Mailgun", b"sender=a&token=b&signature=c", {}, "inbound routes and legacy webhooks"),
        ("Mailgun", multipart(b"signature"), {}, "inbound routes and legacy webhooks"),
        ("SendGrid", multipart(b"envelope"), {}, "Inbound Parse is not supported"),
        ("Adyen", NOTICE, {}, "direct-debit notices without"),
        ("AdyenPlatform", NOTICE, {}, "direct-debit notices without"),
        ("Adyen", NOTICE, {"HmacSignature": "AA=="}, "the AdyenPlatform class takes"),
        ("Adyen", b"eventCode=CAPTURE&pspReference=1", {}, "choose JSON"),
        ("Adyen", b'<?xml version="1.0"?><notificationItems/>', {}, "choose JSON"),
        ("AdyenPlatform", b'{"notificationItems": []}', {}, "the Adyen class takes"),
        ("PayPal", b"a=1", {}, "header is missing"),
        ("Paddle", b'{"url": "/?a=1&p_signature=A"}', {}, "header is missing"),
    ],
)
def test_the_log_names_the_product(lite, caplog, name, body, headers, logged):
    secret = SENDGRID_KEY if name == "SendGrid" else "ab" * 32
    lite.ledger("source", getattr(providers, name)(), secret=secret)
    assert lite.client.post("/webhooks/source", data=body, headers=headers).status_code == 401
    assert logged in caplog.text
    assert lite.states() == {}


def test_an_event_that_quotes_a_form_is_accepted(lite):
    lite.ledger("source", providers.Mailgun())
    event = {"id": "1", "event": "clicked", "url": "https://shop.example/?a=1&signature=b"}
    assert lite.deliver(event, "source").status_code == 200


def test_a_direct_debit_notice_with_a_signed_body_runs(lite):
    lite.ledger("source", providers.AdyenPlatform(), secret="ab" * 32)
    assert lite.deliver(NOTICE, "source").status_code == 200
    assert len(lite.effects()) == 1
