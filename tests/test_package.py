"""The package as it is shipped, and the shop that newcomers copy."""

import ast
import json
import shutil
import subprocess
import sys
import zipfile
from importlib.util import resolve_name

import requests

from .servers import ROOT, gunicorn, post
from .shop import SECRET

PLAIN = "backoff credentials errors events exact_json handlers logs records settings signals text"
WEB = (
    "__init__ alembic_host answers blueprint cli dashboard endpoint idempotent metrics runtime "
    "host_database source testing"
)
PLAIN_LAYER, PROVIDERS, STORE, RULES, WEB_LAYER = range(5)
LOWEST_LAYER_THAT_MAY_IMPORT = {"flask": WEB_LAYER, "werkzeug": WEB_LAYER, "click": WEB_LAYER}


def layer(module):
    top = [*module.split("."), "__init__"][1]
    layers = dict.fromkeys(PLAIN.split(), PLAIN_LAYER) | dict.fromkeys(WEB.split(), WEB_LAYER)
    return {**layers, "providers": PROVIDERS, "store": STORE}.get(top, RULES)


def imports(path, package):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def test_imports_point_downward():
    for path in (ROOT / "webhooks").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for name in imports(path, module.rpartition(".")[0]):
            top = name.partition(".")[0]
            needs = layer(name) if top == "webhooks" else LOWEST_LAYER_THAT_MAY_IMPORT.get(top, 0)
            assert layer(module) >= needs, f"{module} imports {name}"
            if top in ("sqlalchemy", "alembic"):
                assert layer(module) in (STORE, WEB_LAYER), f"{module} imports {name}"


def test_the_wheel_is_typed_and_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "webhooks", source / "webhooks")
    for name in ("setup.cfg", "pyproject.toml", "README.rst"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    for path in (ROOT / "webhooks").rglob("*.*"):
        assert path.suffix == ".pyc" or (site / path.relative_to(ROOT)).exists()
    shutil.copy(ROOT / "wsgi.py", site)
    program = "import wsgi, webhooks; print(webhooks.__file__); wsgi.app.cli.main()"
    command = [sys.executable, "-c", program, "webhooks", "migrate"]
    output = subprocess.run(command, cwd=site, check=True, capture_output=True, text=True).stdout
    assert output.startswith(str(site))
    assert "now at revision" in output


def test_the_shop_credits_a_payment_once(tmp_path):
    env = {"DATABASE_URL": f"sqlite:///{tmp_path}/shop.db", "WEBHOOKS_STRIPE_SECRET": SECRET}
    event = json.loads((ROOT / "samples/events/stripe.json").read_text())
    with gunicorn("wsgi:app", env) as server:
        statuses = [post(f"{server}/webhooks/stripe", event).status_code for _ in range(2)]
        ledger = requests.get(f"{server}/ledger", timeout=30).json()
    assert statuses == [200, 200]
    assert ledger == {"credits": [{"payment": "pi_sample_1", "cents": 4200}], "total_cents": 4200}
