"""Reading a router's /metrics."""

import shutil
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool on PATH")


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [
            s for family in text_string_to_metric_families(text) for s in family.samples
        ]

    def total(self, name, **labels):
        """The sum of kvmesh_NAME's series that have these labels."""
        return sum(
            sample.value
            for sample in self.samples
            if sample.name == f"kvmesh_{name}" and labels.items() <= sample.labels.items()
        )


def get_text(fleet, path):
    key = fleet.environment.get("KVMESH_ADMIN_KEY", "")
    request = urllib.request.Request(fleet.url + path, headers={"Authorization": f"Bearer {key}"})
    with urllib.request.urlopen(request) as response:
        return response.read().decode()


def scrape(fleet):
    return Scrape(get_text(fleet, "/metrics"))
