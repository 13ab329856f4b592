"""Post the sample Stripe event, freshly signed, to the URL given as the argument."""

import os
import sys
from pathlib import Path

import requests

from webhooks.providers import Delivery, Stripe

body = Path(__file__).with_name("events").joinpath("stripe.json").read_bytes()
signed = Stripe().sign(Delivery(body), os.environ.get("WEBHOOKS_STRIPE_SECRET", "whsec_demo"))
answer = requests.post(sys.argv[1], data=body, headers=dict(signed.headers), timeout=10)
print(answer.status_code, answer.text)
