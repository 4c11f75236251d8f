# Sourced by scripts/test and .ci/run, after environment.sh: the programs that the tests start.
# All but the browser are unpacked into .venv, so no service is installed.
# shellcheck shell=bash

programs=$venv/programs
export PATH=$programs/bin:$PATH

need_programs() {
  mkdir -p "$programs/bin"
  has etcd || from_debian etcd-server etcd || from_conda etcd etcd ||
    fail "The tests need etcd on PATH: 'apt-get install etcd-server', or 'conda install -c conda-forge etcd'."
  has prometheus || from_debian prometheus prometheus || fail "The tests need prometheus on PATH."
  has promtool || link_from_debian promtool || from_debian promtool promtool || fail "The tests need promtool on PATH."
  has helm || from_conda kubernetes-helm helm ||
    fail "The tests need helm on PATH, or micromamba, mamba or conda to install conda-forge's kubernetes-helm."
  has kube-apiserver || from_conda kubernetes-server kube-apiserver ||
    fail "The tests need kube-apiserver on PATH, or micromamba, mamba or conda to install conda-forge's kubernetes-server."
  has chromedriver || install_from_debian chromium chromium-driver ||
    fail "The tests need a browser: 'apt-get install chromium chromium-driver'."
  has ip || install_from_debian iproute2 || fail "The tests need ip on PATH: 'apt-get install iproute2'."
} >&2

# from_debian PACKAGE PROGRAM
from_debian() (
  has apt-get && cd "$programs" || return
  say "Unpacking $1 into $programs"
  apt-get download "$1" || { apt-get update && apt-get download "$1"; } || return
  dpkg --extract "$1"_*.deb debian && rm "$1"_*.deb && link_from_debian "$2"
)

link_from_debian() { [[ -x $programs/debian/usr/bin/$1 ]] && ln -sf "../debian/usr/bin/$1" "$programs/bin/$1"; }

# from_conda PACKAGE PROGRAM
from_conda() {
  local conda
  conda=$(command -v micromamba || command -v mamba || command -v conda) || return
  say "Installing $1 into $programs"
  "$conda" create --quiet --yes --prefix "$programs/$1" --override-channels --channel conda-forge "$1" &&
    ln -sf "../$1/bin/$2" "$programs/bin/$2"
}

# For what needs the system's libraries, or its privileges.
install_from_debian() {
  has apt-get && ((EUID == 0)) || return
  say "Installing $*"
  apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@" >/dev/null
}
