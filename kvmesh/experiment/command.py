"""From the command's flags to its report."""

import contextlib
import errno
import json
import logging
import socket
import sys
from argparse import Namespace
from collections.abc import AsyncIterator, Callable
from datetime import datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

from kvmesh.cli import DEMO_MODEL
from kvmesh.client import FleetClient
from kvmesh.demo import demo_fleet
from kvmesh.experiment.live import Replay
from kvmesh.experiment.plan import Plan
from kvmesh.experiment.report import as_text, check_destination, write_report
from kvmesh.experiment.samples import Arm, Run
from kvmesh.experiment.summary import summarise
from kvmesh.experiment.survey import prime, survey
from kvmesh.options import OPTIONS
from kvmesh.process import run_until_signal, with_progress

log = logging.getLogger(__name__)

# Nobody asked for the demo fleet, so it must not join a real one's servers or write to its files.
_OF_THE_USERS_FLEET = (
    *("redis", "ray", "fleet", "host", "api_key", "served_model_name"),
    *("disk_dir", "disk_cache", "request_log", "audit_log"),
)


def experiment(settings: Namespace) -> None:
    page = Path(settings.report or f"kvmesh-experiment-{datetime.now():%Y%m%d-%H%M%S}.html")
    check_destination(page, settings.trace, settings.config)
    plan, runs = Plan(settings), list[Run]()
    try:
        run_until_signal("kvmesh", _measure(settings, plan, runs.append))
    finally:  # Whatever ended it, even a fleet that would not stop.
        if runs and any(arm.samples for arm in runs[0].arms):
            figures = summarise(runs[0])
            written = write_report(figures, page)
            print(json.dumps(figures) if settings.json else f"\n{as_text(figures)}\n", flush=True)
            print(written, file=sys.stderr)
    if not runs or runs[0].interrupted:
        sys.exit(130)


async def _measure(settings: Namespace, plan: Plan, keep: Callable[[Run], None]) -> None:
    async with (
        _fleet(settings) as url,
        FleetClient(url, settings.admin_key) as admin,
        FleetClient(url, settings.api_key or settings.admin_key, settings.admin_key) as sender,
    ):
        await admin.ask("/admin/replicas")  # A missing admin key is the first thing to name.
        surveying = survey(sender, admin, settings.model, plan.timeout)
        fleet = await with_progress("Measuring the fleet's speed", surveying)
        workload = plan.workload(fleet)
        run = Run(workload, fleet.description, fleet.replicas, fleet.costs, plan.timeout)
        run.arms = [Arm(name) for name in plan.arms]
        run.notes, run.interrupted = fleet.notes + plan.notes(workload, fleet), True
        keep(run)
        _announce(run)
        await prime(sender, fleet, max(r.tokens for r in workload.requests), plan.timeout)
        for arm in run.arms:
            await Replay(arm, run, fleet, sender, admin).run()
        run.interrupted = False


@contextlib.asynccontextmanager
async def _fleet(settings: Namespace) -> AsyncIterator[str]:
    if settings.url != OPTIONS["url"].default or _is_listening(settings.url):
        yield settings.url
        return
    log.info("No router is at %s, so this is on the demo fleet", settings.url)
    settings.model = settings.model or DEMO_MODEL
    for name in _OF_THE_USERS_FLEET:
        setattr(settings, name, OPTIONS[name].default)
    async with demo_fleet(settings) as url:
        yield url


def _is_listening(url: str) -> bool:
    """A fleet that is still loading listens, though it does not answer yet."""
    address = urlsplit(url)
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((address.hostname, address.port)) != errno.ECONNREFUSED


def _announce(run: Run) -> None:
    workload = run.workload
    seconds = sum(
        workload.seconds(workload.measured) + arm.is_warmed * workload.seconds(workload.earlier)
        for arm in run.arms
    )
    log.info(
        "Replaying %d requests of %s in %d arm(s), which takes about %s. "
        "Ctrl-C keeps what has been measured.",
        len(workload.measured),
        workload.name,
        len(run.arms),
        timedelta(seconds=round(seconds)),
    )
    for note in run.notes:
        log.warning("%s", note)
