# For the scripts that set up another platform's Python in .platforms, on Debian for x86-64.
# They unpack packages there and install none, so the machine stays as it is.
set -eu
PROJECT=$(cd "$(dirname "$0")/../.." && pwd)
PYTHON=$PROJECT/.venv/bin/python
HERE=$PROJECT/.platforms/$(basename "$0" .sh)
rm -rf "$HERE"
mkdir -p "$HERE"

# apt_for ARCHITECTURE ARGUMENTS: apt-get, for a machine on which nothing is installed.
apt_for() {
    state=$HERE/apt/$1
    mkdir -p "$state/lists/partial" "$state/archives/partial"
    touch "$state/status"
    architecture=$1
    shift
    (cd "$state/archives" && apt-get -qq -o Acquire::Retries=3 -o Acquire::Languages=none \
        -o APT::Architecture="$architecture" -o APT::Architectures="$architecture" \
        -o APT::Sandbox::User="$(id -un)" -o Dir::State::Lists="$state/lists" \
        -o Dir::State::status="$state/status" -o Dir::Cache="$state" "$@")
}

# unpack ARCHITECTURE FOLDER: the packages that apt_for has fetched.
unpack() {
    for package in "$HERE/apt/$1"/archives/*.deb; do
        dpkg --extract "$package" "$2"
    done
}

# install_wheels FOLDER SYSTEM VERSION ARGUMENTS: lockstep[serve]'s and the tests' requirements.
install_wheels() {
    folder=$1 system=$2 version=$3
    shift 3
    # pip would judge their markers by this machine.
    "$PYTHON" - "$PROJECT/pyproject.toml" "$system" >"$HERE/requirements.txt" <<END
import pathlib, sys, tomllib
from packaging.requirements import Requirement
project = tomllib.loads(pathlib.Path(sys.argv[1]).read_text())["project"]
for x in map(Requirement, project["dependencies"] + project["optional-dependencies"]["serve"]):
    if x.marker is None or x.marker.evaluate({"sys_platform": sys.argv[2]}):
        print(f"{x.name}{x.specifier}")
END
    "$PYTHON" -m pip install -qq --disable-pip-version-check --no-warn-conflicts --no-compile \
        --target "$folder" --only-binary :all: --python-version "$version" \
        -r "$HERE/requirements.txt" onnxruntime psutil pytest "$@"
}
