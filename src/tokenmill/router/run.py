"""The server's app, over a fleet."""

from functools import partial

from fastapi import FastAPI

from tokenmill.router.dispatch import Dispatcher
from tokenmill.router.fleet import Fleet
from tokenmill.router.settings import RouterSettings
from tokenmill.server.app import create_app
from tokenmill.server.run import open_ports, run
from tokenmill.server.settings import Settings
from tokenmill.server.store import Store


def create_router(fleet: Fleet, settings: Settings, store: Store) -> FastAPI:
    app = create_app(fleet, settings, store, partial(Dispatcher, fleet))
    app.state.serving.admit = fleet.admit
    app.state.serving.metrics.registry.register(fleet.metrics.registry)
    return app


def route(routing: RouterSettings, settings: Settings) -> None:
    store = Store(settings.state_dir, settings.state_days)
    with open_ports(settings) as ports:
        app = create_router(fleet := Fleet(routing), settings, store)
        run(app, ports, settings, "its workers' models", fleet.start)
