#!/bin/sh
# Sets up Python for Windows under Wine. .platforms/windows/python runs it. It needs micromamba.
. "$(dirname "$0")/common.sh"
VERSION=3.12

fetch_wine() {
    apt_for amd64 update
    apt_for amd64 download wine64 libwine libunwind8 libz-mingw-w64
    unpack amd64 "$HERE/wine"
    # Debian's launcher looks for the server in /usr.
    ln -sf wineserver64 "$HERE/wine/usr/lib/wine/wineserver"
    cp "$HERE"/wine/usr/x86_64-w64-mingw32/lib/zlib1.dll "$HERE"/wine/usr/lib/*/wine/x86_64-windows
}

fetch_python() {
    CONDA_OVERRIDE_WIN=10 micromamba create --quiet --yes --prefix "$HERE/conda" --always-copy \
        --platform win-64 --channel conda-forge "python=$VERSION"
    # It calls a function that Wine 8 lacks, and Python does without it.
    rm "$HERE/conda/DLLs/_wmi.pyd"
    # So do later builds of pydantic.
    install_wheels "$HERE/conda/Lib/site-packages" win32 "$VERSION" --platform win_amd64 \
        colorama huggingface_hub 'pydantic<2.7'
}

fetch_python &
fetch_wine
wait $!

# Wine's own C runtime lacks functions that NumPy calls, so Microsoft's comes first.
cat >"$HERE/environment" <<END
export WINEPREFIX='$HERE/prefix' WINEDEBUG=-all WINESERVER='$HERE/wine/usr/lib/wine/wineserver64'
export WINEDLLOVERRIDES='mscoree,mshtml,winedbg.exe,winemenubuilder.exe,winedevice.exe=;ucrtbase=n,b'
export WINEPATH='Z:$HERE/conda;Z:$HERE/conda/Library/bin' WINELOADER='$HERE/wine/usr/lib/wine/wine64'
export LD_LIBRARY_PATH='$HERE/wine/usr/lib/x86_64-linux-gnu' PYTHONPATH='Z:$PROJECT/src'
unset PYTHONDONTWRITEBYTECODE
END
. "$HERE/environment"
"$WINELOADER" winecfg -v win10
"$WINESERVER" --wait
rm -r "$HERE/apt"

# Python does not start with its streams in a Unix file, hence the pipe.
cat >"$HERE/python" <<END
#!/bin/bash
set -o pipefail
. '$HERE/environment'
"\$WINELOADER" '$HERE/conda/python.exe' "\$@" </dev/null 2>&1 | cat
END
chmod +x "$HERE/python"
