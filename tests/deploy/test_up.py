"""deploy/up, with programs that record their arguments in place of docker, kind, kubectl and helm."""

import subprocess

from tests.deploy.chart import DEPLOY, ROOT, container_of, render


def run_up(folder, context, *arguments):
    for name in ("docker", "kind", "kubectl", "helm"):
        (folder / name).write_text(f'#!/bin/sh\necho {name} "$@" >>{folder}/calls\necho {context}\n')
        (folder / name).chmod(0o755)
    env = {"PATH": f"{folder}:/usr/bin:/bin"}
    done = subprocess.run([DEPLOY / "up", *arguments], env=env, capture_output=True, text=True)
    return done, [line.split() for line in (folder / "calls").read_text().splitlines()]


def test_the_image_that_is_pushed_is_the_one_that_is_installed(tmp_path):
    _, calls = run_up(tmp_path, "production", "--set", "model=mine", "--gpu", "--push", "team/baton")
    *_, push, install = calls
    assert push[:2] == ["docker", "push"] and "DEVICE=cuda" in calls[1]
    objects = render(*install[install.index("--set-string") :])
    decode = container_of(objects, "decode")
    assert (decode["image"], decode["args"][1]) == (push[2], "mine")
    assert "nvidia.com/gpu" in decode["resources"]["limits"]
    assert {("Deployment", f"baton-{name}") for name in ("prometheus", "grafana", "scaler")} <= objects.keys()


def test_a_local_cluster_is_handed_the_image(tmp_path):
    _, calls = run_up(tmp_path, "kind-trial")
    assert calls[-2][:5] == ["kind", "load", "docker-image", "--name", "trial"]


def test_another_cluster_needs_a_repository_before_anything_is_built(tmp_path):
    done, calls = run_up(tmp_path, "production")
    assert done.returncode == 1 and "pass --push" in done.stderr
    assert [call[0] for call in calls] == ["kubectl"]


def test_the_builds_context_holds_every_folder_of_the_package():
    kept = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    linked = {path.name for path in (ROOT / "src/baton").iterdir() if path.is_symlink()}
    assert "router" in linked and linked <= kept
