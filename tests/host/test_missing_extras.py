"""A feature whose library is absent names the extra that brings it."""

import sys

import pytest
from flask import Flask

from webhooks import ConfigurationError, Webhooks
from webhooks.dashboard import Metrics


def refusal_of(url):
    app = Flask("host")
    app.config["WEBHOOKS_DATABASE_URL"] = url
    hooks = Webhooks()
    app.register_blueprint(hooks)
    with app.app_context(), pytest.raises(ConfigurationError) as raised:
        list(hooks.events())
    assert "hunter2" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("scheme", "module", "extra"),
    [
        ("postgresql+psycopg", "psycopg", "postgresql"),
        ("mysql+pymysql", "pymysql", "mysql"),
        ("mariadb+pymysql", "pymysql", "mysql"),
    ],
)
def test_a_missing_driver_names_its_extra(monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert refusal_of(f"{scheme}://shop:hunter2@/shop") == (
        f"A {scheme}:// URL needs the {extra} extra. "
        f'Run: pip install "flask-webhook-inbox[{extra}]"'
    )


def test_a_driver_that_no_extra_brings_is_named_with_the_url_to_use_instead(monkeypatch):
    monkeypatch.setitem(sys.modules, "MySQLdb", None)
    message = refusal_of("mysql://shop:hunter2@/shop")
    assert "MySQLdb" in message
    assert "change the URL. A mysql+pymysql:// URL needs the mysql extra" in message


def test_metrics_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(ConfigurationError, match=r'pip install "flask-webhook-inbox\[metrics\]"'):
        Metrics(Webhooks(), authorize=lambda: True)
