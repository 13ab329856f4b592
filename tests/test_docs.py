"""The examples in the README and the manual run."""

import re
import shlex
import textwrap
from types import SimpleNamespace

import pytest
import responses
import stripe
from flask import request, session

from webhooks.testing import deliver

from .support.servers import ROOT

# Defines what the examples take for granted, on top of the quickstart's app.
PRELUDE = """
class Order(db.Model):
    id = db.Column(db.String, primary_key=True)
    status = db.Column(db.String)

class Subscription(db.Model):
    id = db.Column(db.String, primary_key=True)
    status = db.Column(db.String)

class Shipment(db.Model):
    checkout = db.Column(db.String, primary_key=True)

secrets_by_customer = {"acme": "secret"}
app.config.update(WEBHOOKS_SHOPIFY_SECRET="secret", WEBHOOKS_CONNECT_SECRET="secret")
"""
REGISTER = 'app.register_blueprint(hooks, url_prefix="/webhooks")'
QUICKSTART = (ROOT / "samples/quickstart/app.py").read_text()


def blocks(page, language):
    pattern = rf"^( *)\.\. code-block:: {language}\n((?:\n|\1 +.*\n)+)"
    found = re.findall(pattern, (ROOT / page).read_text(), re.MULTILINE)
    assert found
    return [textwrap.dedent(body) for _, body in found]


@pytest.fixture
def run(tmp_path):
    def program(source):
        path = tmp_path / "app.py"
        path.write_text(source.replace("sqlite:///app.db", f"sqlite:///{tmp_path}/app.db"))
        names = {"stripe": stripe, "request": request, "session": session, "__name__": "app"}
        exec(compile(path.read_text(), path, "exec"), names)
        return names

    return program


def with_examples(page):
    return QUICKSTART.replace(REGISTER, "\n".join([PRELUDE, *blocks(page, "python"), REGISTER]))


def send(app, event_id, event_type, created=1, **resource):
    event = {"created": created, "data": {"object": resource}}
    return deliver(app.test_client(), "stripe", event, id=event_id, type=event_type).status_code


def test_the_readme(run):
    start, end = QUICKSTART.index("hooks = "), QUICKSTART.index("@app.get")
    (example,) = blocks("README.rst", "python")
    app = run(QUICKSTART[:start] + example + QUICKSTART[end:].replace(REGISTER, ""))["app"]
    assert send(app, "evt_1", "payment_intent.succeeded", id="pi_1", amount=5) == 200
    assert app.test_client().get("/balance").json == {"cents": 5}


def test_the_quickstart_and_the_runbook(run, serve, monkeypatch):
    app = run(QUICKSTART)["app"]
    address = serve(SimpleNamespace(app=app))
    commands = [
        line.removeprefix("$ flask ").replace("http://127.0.0.1:5000", address)
        for page in ("docs/quickstart.rst", "docs/howto/operations.rst")
        for block in blocks(page, "console")
        for line in block.splitlines()
        if line.startswith("$ flask ")
    ]
    for command in commands:
        monkeypatch.chdir(ROOT if "samples/" in command else ROOT / "samples/quickstart")
        result = app.test_cli_runner().invoke(args=shlex.split(command))
        assert result.exit_code == 0, (command, result.output)
    assert app.test_client().get("/balance").json == {"cents": 2 * 4200}


def test_handlers(run):
    app = run(with_examples("docs/howto/handlers.rst"))["app"]
    assert send(app, "a", "invoice.paid", metadata={"order": "1"}) == 503
    assert send(app, "b", "invoice.paid", metadata={}) == 200
    assert deliver(app.test_client(), "github", {}, type="push", tenant="acme").status_code == 200


@responses.activate
def test_guarantees(run, monkeypatch):
    monkeypatch.setattr(stripe, "api_key", "sk_test_fake")
    refund = responses.post("https://api.stripe.com/v1/refunds", json={"id": "re_1"})
    names = run(with_examples("docs/explanation/guarantees.rst"))
    app = names["app"]
    statuses = [
        send(app, "a", "charge.dispute.closed", charge="ch_1"),
        *(
            send(app, it, "checkout.session.completed", id="cs", payment_status="paid")
            for it in "bc"
        ),
        send(app, "d", "customer.subscription.updated", 2, id="sub", status="active"),
        send(app, "e", "customer.subscription.created", 1, id="sub", status="incomplete"),
    ]
    assert (statuses, refund.call_count) == ([200] * 5, 1)
    with app.app_context():
        assert names["Subscription"].query.one().status == "active"


def test_monitoring(run):
    client = run(with_examples("docs/howto/monitoring.rst"))["app"].test_client()
    assert client.get("/admin/webhooks/").status_code == 403
    assert client.get("/metrics", environ_base={"REMOTE_ADDR": "10.0.0.9"}).status_code == 200


def test_testing(run):
    names = run(with_examples("docs/howto/testing.rst"))
    names["test_a_payment_is_credited_once"]()
    assert names["app"].test_client().get("/balance").json == {"cents": 4200}
