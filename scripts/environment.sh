# Sourced by scripts/up, scripts/test and .ci/run. `set_up` leaves the interpreter to use in $python.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
cpu_torch=2.13.0
nixl=1.5.2

say() { echo "$*" >&2; }
fail() { say "$*"; exit 1; }
has() { command -v "$1" >/dev/null; }

# set_up run|dev: makes .venv and installs Baton, with the development tools for dev. With BATON_PYTHON set, that
# interpreter runs the checkout as it is and nothing is installed.
set_up() {
  if [[ -n ${BATON_PYTHON:-} ]]; then
    python=$(command -v "$BATON_PYTHON") || fail "BATON_PYTHON: cannot find $BATON_PYTHON"
    [[ $python == /* ]] || python=$PWD/$python
    export PYTHONPATH=$root/src${PYTHONPATH:+:$PYTHONPATH}
    return
  fi
  python=$venv/bin/python
  export PATH=$venv/bin:$PATH
  is_installed "$1" || (flock 9 && { is_installed "$1" || install_baton "$1"; }) 9<"$root/pyproject.toml" >&2 ||
    fail "Set-up failed; the cause is above."
}

# A stamp names what was installed, and where: an editable install does not survive a move.
stamp() { echo "$root nixl-$nixl"; cat "$root/pyproject.toml"; }
is_installed() { [[ -x $python && -f $venv/installed-$1 && $(<"$venv/installed-$1") == "$(stamp)" ]]; }

install_baton() {
  local extras="[media,torchao]"
  [[ $1 == dev ]] && extras="[dev]"
  say "Installing Baton into $venv"
  "$python" -m pip --version &>/dev/null || make_venv || return
  if ! "$python" -m pip show --quiet torch &>/dev/null && ! nvidia-smi --list-gpus &>/dev/null; then
    install_cpu_torch || return
  fi
  "$python" -m pip install --editable "$root$extras" || return
  [[ $1 != dev ]] || install_nixl || return
  stamp | tee "$venv/installed-run" >"$venv/installed-$1"
}

# For the tests. The extra would bring NIXL's build for every CUDA version, where only torch's is loaded.
install_nixl() {
  local cuda
  cuda=$("$python" -c 'import torch; print((torch.version.cuda or "12").split(".")[0])') &&
    "$python" -m pip install --no-deps "nixl==$nixl" "nixl-cu$cuda==$nixl"
}

make_venv() {
  local candidate
  for candidate in python3 python3.14 python3.13 python3.12 python3.11; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      "$candidate" -m venv "$venv"
      return
    fi
  done
  fail "Baton needs Python 3.11 or newer."
}

# torch's default build for Linux brings gigabytes of CUDA. pip finds the CPU build only where it has been told of
# one, while uv knows where PyTorch publishes it.
install_cpu_torch() {
  say "There is no GPU here, so installing torch's CPU build"
  "$python" -m pip install "torch==$cpu_torch+cpu" 2>/dev/null && return
  "$python" -m pip install uv && "$python" -m uv pip install --python "$python" --torch-backend cpu "torch==$cpu_torch" &&
    return
  say "torch's CPU build is out of reach, so installing its default build, which is larger"
  "$python" -m pip install "torch==$cpu_torch"
}
