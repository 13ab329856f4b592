"""Credits the shop's ledger from a RabbitMQ queue, once for each message.

    python -m samples.rabbitmq_consumer

The publisher sets ``message_id`` and sends {"payment": "pi_1", "cents": 4200}.
"""

import json
import logging
import os

import pika

from webhooks import Conflict
from wsgi import Credit, app, db, hooks

QUEUE = os.environ.get("QUEUE", "credits")
BROKER_URL = os.environ.get("BROKER_URL", "amqp://guest:guest@127.0.0.1/")


def on_message(channel, delivery, properties, body):
    def credit():
        message = json.loads(body)
        db.session.add(Credit(payment=str(message["payment"]), cents=int(message["cents"])))

    try:
        with app.app_context():
            hooks.once(properties.message_id, credit, scope=QUEUE, fingerprint=body)
    except (Conflict, KeyError, TypeError, ValueError):
        logging.exception("A malformed message goes to the dead-letter exchange, if there is one")
        channel.basic_reject(delivery.delivery_tag, requeue=False)
    except Exception:  # InProgress, or the database is down
        logging.exception("The message will be delivered again")
        channel.connection.sleep(1)
        channel.basic_reject(delivery.delivery_tag, requeue=True)
    else:
        # If we die before this line, the message comes again and `once` does nothing.
        channel.basic_ack(delivery.delivery_tag)


def main():
    channel = pika.BlockingConnection(pika.URLParameters(BROKER_URL)).channel()
    channel.queue_declare(QUEUE, durable=True)
    channel.basic_qos(prefetch_count=10)
    channel.basic_consume(QUEUE, on_message)
    channel.start_consuming()


if __name__ == "__main__":
    main()
