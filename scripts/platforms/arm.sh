#!/bin/sh
# Sets up Debian's Python for AArch64 under QEMU. .platforms/arm/python runs it.
. "$(dirname "$0")/common.sh"
ROOT=$HERE/root

fetch_qemu() {
    apt_for amd64 update
    apt_for amd64 download qemu-user-static
    dpkg --fsys-tarfile "$HERE"/apt/amd64/archives/*.deb |
        tar --extract --directory "$HERE" --strip-components 3 ./usr/bin/qemu-aarch64-static
}

fetch_qemu &
apt_for arm64 update
apt_for arm64 install --yes --download-only --no-install-recommends python3 libstdc++6
unpack arm64 "$ROOT"
VERSION=$(readlink "$ROOT/usr/bin/python3" | sed s/python//)
install_wheels "$ROOT/usr/lib/python3/dist-packages" linux "$VERSION" \
    $(seq -f '--platform manylinux_2_%g_aarch64' 17 28) --platform manylinux2014_aarch64
wait $!
rm -r "$HERE/apt"

# onnxruntime crashes on the host's description of its processors. QEMU looks here first.
mkdir -p "$ROOT/proc"
for number in $(seq 0 $(($(nproc --all) - 1))); do
    printf '%s\t: %s\n' processor "$number" Features 'fp asimd' 'CPU implementer' 0x41 \
        'CPU architecture' 8 'CPU variant' 0x0 'CPU part' 0xd08 'CPU revision' 0
    echo
done >"$ROOT/proc/cpuinfo"

# Bytecode is the same on every processor, and far quicker to make on this one.
"$PYTHON" -m compileall -qq -j0 -x '/(tests?|backend|tools|transformers|quantization|lexers|pyarrow|grpc)/' \
    "$ROOT/usr/lib/python3" "$ROOT/usr/lib/python$VERSION" "$PROJECT/src"

# It names itself as the interpreter, so that child processes are emulated too.
cat >"$ROOT/usr/bin/python" <<END
#!/bin/sh
unset PYTHONDONTWRITEBYTECODE
export QEMU_CPU="\${QEMU_CPU:-max,sve=off,pauth=off}"
exec '$HERE/qemu-aarch64-static' -L '$ROOT' -0 '$ROOT/usr/bin/python' '$ROOT/usr/bin/python3' "\$@"
END
chmod +x "$ROOT/usr/bin/python"
echo "$PROJECT/src" >"$ROOT/usr/lib/python3/dist-packages/lockstep.pth"
ln -s "$ROOT/usr/bin/python" "$HERE/python"
