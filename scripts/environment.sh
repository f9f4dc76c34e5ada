# Sourced by the other scripts: a Python environment of the project's own, and ways to fill it.
# It grows out of $PYTHON (default: python3), whose packages it can use but never changes.

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
user_python=${PYTHON:-python3}
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}

# What the forks import, beside torch, when the rig runs them.
rig_packages=(deepspeed einops numpy packaging pyyaml regex requests sentencepiece six tensorboard)

if ! "$user_python" -c 'import sys; sys.exit(sys.version_info < (3, 8))'; then
    echo "error: this needs Python 3.8 or later, which '$user_python' is not; set PYTHON to one" >&2
    exit 1
fi

checksum() { cksum | cut -d ' ' -f 1; }

# Sets $venv and $python, and sees that torch is there.
open_environment() {
    # One environment for each Python, so that changing to another never mixes their packages.
    venv=$root/.venv-$("$user_python" -c 'import sys; print(sys.prefix, sys.version, sys.argv[1])' "$root" | checksum)
    python=$venv/bin/python
    # This file is away while the environment changes, so an interrupted set-up starts afresh.
    [[ -e $venv/whole ]] && "$python" -c 'import importlib.metadata as m; m.version("torch")' 2>/dev/null && return

    echo "Setting up $venv" >&2
    "$user_python" -m venv --clear "$venv"
    if "$user_python" -c 'import importlib.metadata as m; m.version("torch")' 2>/dev/null; then
        # --system-site-packages would miss the packages of a Python that is itself a virtual environment.
        PYTHONPATH='' "$user_python" -c 'import sys; print(*filter(None, sys.path), sep="\n")' \
            >"$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/user-packages.pth"
    else
        "$python" -m pip install --quiet torch==2.13.0 numpy
    fi
    touch "$venv/whole"
}

# pip_install ARGUMENTS...: run in the project's folder, unless done before. It cannot change torch.
pip_install() {
    local stamp
    stamp=$venv/installed-$(printf '%s\n' "$@" | cat - "$root/setup.cfg" | checksum)
    [[ -e $stamp ]] && return
    echo "Installing $*" >&2
    "$python" -c 'import importlib.metadata as m; print("torch==" + m.version("torch"))' >"$venv/keep-torch.txt"
    rm "$venv/whole"
    (cd "$root" && "$python" -m pip install --quiet --use-pep517 --constraint "$venv/keep-torch.txt" "$@")
    touch "$stamp" "$venv/whole"
}

# unpack VARIABLE NAME ARGUMENTS...: put packages in a folder of their own, and add it to a search path.
unpack() {
    local variable=$1 folder=$venv/releases/$2
    shift 2
    pip_install --no-deps --upgrade --target "$folder" "$@"
    export "$variable=${!variable:+${!variable}:}$folder"
}
