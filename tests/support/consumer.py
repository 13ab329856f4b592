"""The RabbitMQ sample, which reports each ack, or with "die" is killed just before its first."""

import os
import signal
import sys

from pika.adapters.blocking_connection import BlockingChannel

from samples.rabbitmq_consumer import main

acknowledge = BlockingChannel.basic_ack


def basic_ack(channel, tag):
    if sys.argv[1] == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    acknowledge(channel, tag)
    print("acked", flush=True)


BlockingChannel.basic_ack = basic_ack
main()
