"""Putting the policy server together."""

from __future__ import annotations

from oneiro.core.monitor import SILENT, Monitor
from oneiro.serving.policy.rpent_table import RpentTable
from oneiro.serving.policy.served import Served
from oneiro.serving.policy.service import PolicyService
from oneiro.serving.policy.websocket import OpenpiSocket
from oneiro.serving.server import Server
from oneiro.serving.settings import PolicyServerSettings
from oneiro.wire.arrays import MIB

MAX_REQUEST_BYTES = 16 * MIB


def policy_server(
    served: Served, settings: PolicyServerSettings, monitor: Monitor = SILENT
) -> Server:
    service = PolicyService(served, settings)
    methods = RpentTable(service).methods()
    server = Server(service.sessions, methods, settings, MAX_REQUEST_BYTES, monitor)
    socket = OpenpiSocket(service, settings.session_timeout_s, monitor)
    server.app.router.add_get("/", socket.handle)
    server.app.on_shutdown.append(socket.close_all)
    return server
