import subprocess

import yaml

from tests.deploy.chart import ROOT, program

CASES = ROOT / "tests/deploy/alerts_test.yml"


def test_promtool_passes_the_rule_tests():
    done = subprocess.run([program("promtool"), "test", "rules", CASES], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_says_what_to_do_and_is_tested_and_documented():
    (group,) = yaml.safe_load((ROOT / "deploy/helm/baton/files/alerts.yml").read_text())["groups"]
    for rule in group["rules"]:
        assert rule["annotations"].keys() == {"summary", "action"}
        assert f'alertname="{rule["alert"]}"' in CASES.read_text()
        assert f"| `{rule['alert']}` |" in (ROOT / "docs/metrics.md").read_text()
