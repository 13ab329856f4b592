"""Serves localstripe on the socket whose descriptor is given. Its own command is not private."""

import socket
import sys

from aiohttp import web
from localstripe import resources, server

if __name__ == "__main__":
    resources.Store.dump_to_disk = lambda self: None
    web.run_app(server.app, sock=socket.socket(fileno=int(sys.argv[1])), print=None)
